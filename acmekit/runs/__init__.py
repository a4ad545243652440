"""The run directory: settings, checkpoints and metrics. docs/reference/run-directory.md has the format."""

from acmekit.runs.checkpoints import Checkpoint, Checkpoints
from acmekit.runs.directory import RunDirectory
from acmekit.runs.metrics import Metrics

__all__ = ["Checkpoint", "Checkpoints", "Metrics", "RunDirectory"]
