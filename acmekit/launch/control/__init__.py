"""The control plane, over which nodes send each other weights, statuses and reports.

Experience travels through the builder's tables. Everything else travels on channels that the same replay server
holds, so a node needs only one address.
"""

from acmekit.launch.control.plane import (
    EVALUATION,
    REPORTS,
    STATUS,
    VARIABLES,
    Channel,
    ControlPlane,
    Traffic,
    lockstep_channel,
    weights_pause,
)

__all__ = [
    "EVALUATION",
    "REPORTS",
    "STATUS",
    "VARIABLES",
    "Channel",
    "ControlPlane",
    "Traffic",
    "lockstep_channel",
    "weights_pause",
]
