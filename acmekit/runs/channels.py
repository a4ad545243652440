"""The channels of the control plane that a run's replay server holds beside the builder's tables.

On Reverb each channel is a table, which snapshots hold too. So the names and settings here are part of the run format,
and a run that is resumed in one process has to declare them as well.
"""

import numpy as np

from acmekit import replay
from acmekit.replay.served.channels import ChannelSpec
from acmekit.runs.options import RunOptions

PREFIX = "acmekit/"
VARIABLES = PREFIX + "variables"
STATUS = PREFIX + "status"
EVALUATION = PREFIX + "evaluation"
REPORTS = PREFIX + "statistics"

_MAX_WAITING_REPORTS = 10_000


def lockstep_name(actor: int) -> str:
    """The channel on which one actor of a lockstep run gets its weights."""
    return f"{VARIABLES}/{actor}"


def channel_names(options: RunOptions) -> list[str]:
    names = [VARIABLES, STATUS, EVALUATION, REPORTS]
    if options.lockstep:
        names += [lockstep_name(actor) for actor in range(options.num_actors)]
    return names


def spec_of(name: str) -> ChannelSpec:
    """How the channel of this name keeps its messages: only the newest, or in a queue."""
    if name in (VARIABLES, STATUS, EVALUATION):
        return ChannelSpec(name, is_read_once=name == EVALUATION)
    return ChannelSpec(name, queue_size=_MAX_WAITING_REPORTS if name == REPORTS else 1)


def make_control_table(name: str) -> "replay.Table":
    """The Reverb table of byte strings behind a channel."""
    signature = replay.signature(replay.FieldSpec((), np.dtype(object)))
    channel = spec_of(name)
    if channel.queue_size:
        return replay.Table.queue(name, channel.queue_size, signature=signature)
    return replay.Table(
        name=name,
        sampler=replay.selectors.Lifo(),
        remover=replay.selectors.Fifo(),
        max_size=1,
        rate_limiter=replay.rate_limiters.MinSize(1),
        max_times_sampled=1 if channel.is_read_once else 0,
        signature=signature,
    )
