"""What a stopped run has saved, in words. A frozen learner, or one in the middle of an update, saves nothing."""

import shlex

from acmekit.runs import RunDirectory
from acmekit.runs.config import RunConfig
from acmekit.runs.summary import RunResult


def stop_message(directory: RunDirectory, in_python: bool = False) -> str:
    """Says how to go on with a stopped run, and from where."""
    command = "give resume=True" if in_python else f"acmekit resume {shlex.quote(str(directory))}"
    if not directory.checkpoints.count():
        return f"nothing was saved. To start again from the beginning: {command}"
    if not directory.checkpoints.has_learner_state():
        return "only the policy was saved, as the learner has no save(), so the run cannot be resumed"
    return f"to continue: {command}"


def unsaved_work(directory: RunDirectory, result: RunResult) -> str | None:
    """Says how much of a stopped run's work is in no checkpoint, or None if all of it is."""
    saved = list(directory.checkpoints.counts().values())
    is_offline = RunConfig.read(directory).offline
    unit, reached = "update" if is_offline else "step", result.counts().position(is_offline)
    if not saved:
        return f"the run stopped at {unit} {reached:,} without a checkpoint, so nothing was saved" if reached else None
    if result.learner_steps <= saved[-1].learner_steps:
        return None
    return (
        f"the run stopped at {unit} {reached:,} without a checkpoint, so nothing was saved since "
        f"{unit} {saved[-1].position(is_offline):,}"
    )
