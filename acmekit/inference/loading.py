"""Reads what acting needs from a run."""

import logging
import os
from typing import NamedTuple

from acmekit.envs import Spaces
from acmekit.errors import UsageError
from acmekit.inference.loaded_policy import LoadedPolicy
from acmekit.runs import Checkpoint, RunDirectory
from acmekit.runs.config import RunConfig
from acmekit.settings import Field, spelled
from acmekit.system.devices import share_the_gpu
from acmekit.system.dispatch import dispatch_synchronously
from acmekit.training import recording
from acmekit.training.bound_builder import BoundBuilder
from acmekit.training.checkpointer import progress_of
from acmekit.training.experiment import Experiment
from acmekit.training.weights import HeldVariables

_log = logging.getLogger(__name__)

STEP_HELP = "Use the weights of the kept checkpoint nearest to this step."
_FAR = 0.75  # A step below this share of the earliest checkpoint's has none near it.
_STEP = Field("step", int | None, None, {"minimum": 0})


class Trained(NamedTuple):
    """All that acting needs of a run."""

    experiment: Experiment
    agent: BoundBuilder
    spaces: Spaces
    variables: HeldVariables


def load_trained(
    directory: RunDirectory,
    experiment: Experiment | None,
    best: bool,
    step: int | None,
    needs_environment: bool = False,
) -> Trained:
    """Reads a run. The arguments are those of `load_policy`, and whether its environments must be loaded too."""
    share_the_gpu()
    dispatch_synchronously()
    config = RunConfig.read(directory)
    checkpoint = _checkpoint(directory, best, _STEP.parse(step), config.offline)
    progress = progress_of(checkpoint)
    variables = HeldVariables(checkpoint.policy(), progress.counts(), progress.normalisers)
    if experiment is None:
        experiment = recording.rebuild(directory, needs_environment)
    elif isinstance(experiment, Experiment):
        experiment = recording.as_trained(experiment, directory)
        recording.warn_of_differences(experiment, directory, needs_environment)
    else:
        raise UsageError(f"experiment must be an Experiment, but it is {experiment!r:.80}.\nFor a step, write step=N.")
    spaces = recording.spaces_of(config)
    return Trained(experiment, BoundBuilder(experiment, spaces), spaces, variables)


def _checkpoint(directory: RunDirectory, best: bool, step: int | None, is_offline: bool) -> Checkpoint:
    if step is not None and best:
        raise UsageError(f"{spelled('best')} and {spelled('step')} each choose the weights.\nGive only one.")
    nearest = None if step is None else directory.checkpoints.nearest(step, is_offline)
    if step is None or nearest is None:
        return directory.required_checkpoint(best)
    earliest = min(counts.position(is_offline) for counts in directory.checkpoints.counts().values())
    if step < _FAR * earliest:
        _log.warning(
            f"the earliest kept checkpoint is at {earliest:,}, well after {step:,}. "
            f"To keep others, train with {spelled('checkpoint_every')} and {spelled('keep_checkpoints')}."
        )
    return nearest


def load_policy(
    out: str | os.PathLike[str], experiment: Experiment | None = None, *, best: bool = False, step: int | None = None
) -> LoadedPolicy:
    """The evaluation policy of a run, by default with the weights of its latest checkpoint.

    This imports the code that the run references, so load only runs that you trust.

    Args:
        out: The run directory.
        experiment: Supplies a builder or networks that cannot be imported, such as those of a notebook.
        best: Takes the weights of the best evaluation.
        step: Takes those of the kept checkpoint nearest to this step or, in an offline run, this update.
    """
    _, agent, spaces, variables = load_trained(RunDirectory(out), experiment, best, step)
    return LoadedPolicy(agent, spaces, variables)
