"""Reads what acting needs from a run."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator
from typing import Literal, NamedTuple

from acmekit.config.experiment import Experiment
from acmekit.envs import Spaces
from acmekit.envs.running_statistics import normalises_observations
from acmekit.errors import UsageError
from acmekit.inference.loaded_policy import LoadedPolicy
from acmekit.runs import Checkpoint, RunDirectory
from acmekit.runs.code import kept, sources
from acmekit.runs.config import RunConfig
from acmekit.settings import Field, spelled
from acmekit.system.devices import dispatch_synchronously, share_the_gpu
from acmekit.training import recording
from acmekit.training.bound_builder import BoundBuilder
from acmekit.training.checkpointer import progress_of
from acmekit.training.weights import HeldVariables

_log = logging.getLogger(__name__)

STEP_HELP = "Use the weights of the kept checkpoint nearest to this step."
SAMPLE_HELP = "Sample the actions of a stochastic policy, in place of taking the likeliest."
_FAR = 0.75  # A step below this share of the earliest checkpoint's has none near it.
_LATE = 1.5  # A batch of environments can pass a checkpoint's step.
_STEP = Field("step", int | None, None, {"minimum": 0})
_SEED = Field("seed", int, 0, {"minimum": 0, "maximum": 2**31 - 1})
_SAMPLE = Field("sample", bool, False, {})


class Trained(NamedTuple):
    """All that acting needs of a run."""

    experiment: Experiment
    agent: BoundBuilder
    spaces: Spaces
    variables: HeldVariables
    code: kept.KeptCode


@contextlib.contextmanager
def using_run(
    directory: RunDirectory,
    experiment: Experiment | None,
    best: bool,
    step: int | None,
    sample: bool,
    environments: Literal["always", "if normalising", "never"],
) -> Iterator[Trained]:
    """Reads a run, for a block in which the user's code is that which trained it.

    The arguments are those of `load_policy`, and when the run's environments must be loaded too.
    """
    share_the_gpu()
    dispatch_synchronously()
    config = RunConfig.read(directory)
    checkpoint = _checkpoint(directory, best, _STEP.parse(step), config)
    progress = progress_of(checkpoint)
    variables = HeldVariables(checkpoint.policy(), progress.counts(), progress.normalisers)
    is_normalising = normalises_observations(variables.normalisers)
    needs_environment = environments == "always" or (environments == "if normalising" and is_normalising)
    if not isinstance(experiment, Experiment | None):
        raise UsageError(f"experiment must be an Experiment, but it is {experiment!r:.80}.\nFor a step, write step=N.")

    position = progress.counts().position(config.offline)
    later_edits = [(each.name, each.old, each.new) for each in config.changes if each.actor_steps >= position]
    records = config.code().values() if needs_environment and not experiment else (config.builder, config.networks)
    files = [record.source for record in records if record and record.source]
    is_current = not later_edits and all(sources.is_current(file, directory) for file in files)
    if experiment:
        experiment = recording.as_trained(experiment, directory, "shapes_weights")
        recording.warn_of_differences(experiment, directory, needs_environment)
        if is_current or not _can_load_agent(config, directory):
            files = []

    code = kept.of_run(directory, files, later_edits)
    with code.using():
        if experiment is None:
            # With the files as they were, what remains to warn of is a value that comes from outside them.
            experiment = recording.rebuild(directory, needs_environment, warn=is_current)
        elif files:
            own = recording.rebuild(directory, needs_environment=False, warn=False)
            experiment = dataclasses.replace(experiment, builder=own.builder, network_factory=own.network_factory)
        spaces = recording.spaces_of(config)
        agent = BoundBuilder(experiment, spaces)
        if _SAMPLE.parse(sample) and not agent.has_stochastic_policy:
            raise UsageError(
                f"{config.builder.label} learns no distribution over these actions, so there is none to sample.\n"
                f"Leave out {spelled('sample')}. A builder that does learn one declares `stochastic_policy = True`."
            )
        yield Trained(experiment, agent, spaces, variables, code)


def _can_load_agent(config: RunConfig, directory: RunDirectory) -> bool:
    """Whether the run has its builder and networks without the help of an experiment."""
    records = [record for record in (config.builder, config.networks) if record]
    copies = [sources.copy_root(record.source, directory) for record in records if record.source]
    return all(record.reference for record in records) and all(copy and copy.is_dir() for copy in copies)


def _checkpoint(directory: RunDirectory, best: bool, step: int | None, config: RunConfig) -> Checkpoint:
    if step is not None and best:
        raise UsageError(f"{spelled('best')} and {spelled('step')} each choose the weights.\nGive only one.")
    nearest = None if step is None else directory.checkpoints.nearest(step, config.offline)
    if step is None or nearest is None:
        return directory.required_checkpoint(best)
    earliest = min(counts.position(config.offline) for counts in directory.checkpoints.counts().values())
    if step < _FAR * earliest:
        problem = f"the earliest kept checkpoint is at {earliest:,}, well after {step:,}."
        if earliest - step > _LATE * config.options.checkpoint_every:  # A nearer one was deleted, or never saved.
            flags = f"{spelled('checkpoint_every')} and {spelled('keep_checkpoints')}"
            raise UsageError(f"{problem}\nTo keep others, train with {flags}.")
        _log.warning(problem)
    return nearest


def load_policy(
    out: str | os.PathLike[str],
    experiment: Experiment | None = None,
    *,
    best: bool = False,
    step: int | None = None,
    sample: bool = False,
    seed: int = 0,
) -> LoadedPolicy:
    """The evaluation policy of a run, by default with the weights of its latest checkpoint.

    This runs the code in the run's `code/` folder, so load only runs that you trust.

    Args:
        out: The run directory.
        experiment: Supplies a builder or networks that cannot be imported, such as those of a notebook.
        best: Takes the weights of the best evaluation.
        step: Takes those of the kept checkpoint nearest to this step or, in an offline run, this update.
        sample: Samples the actions of a stochastic policy, in place of taking the likeliest.
        seed: Seeds those samples.
    """
    with using_run(RunDirectory(out), experiment, best, step, sample, "never") as trained:
        return LoadedPolicy(trained.agent, trained.spaces, trained.variables, trained.code, sample, _SEED.parse(seed))
