"""`RunContext`, which is all that a process needs to know in order to do its part of a run."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence

from acmekit import acme_compat
from acmekit.builders import LearnerConfig
from acmekit.config import recording
from acmekit.config.experiment import Experiment
from acmekit.envs import EnvironmentBatch, Spaces
from acmekit.errors import UsageError
from acmekit.runs import RunDirectory
from acmekit.runs.options import SELF_PLAY_OPTIONS, RunOptions
from acmekit.runs.record import RunRecord
from acmekit.settings import spelled
from acmekit.system.logs import logging_to
from acmekit.system.stopping import Stop, Watchdog
from acmekit.training import environments, held_out, seeds
from acmekit.training.environments import Prebuilt


@dataclasses.dataclass(frozen=True)
class RunContext:
    """An experiment that has passed its checks, with its options, its environment's spaces and its directory."""

    experiment: Experiment
    options: RunOptions
    spaces: Spaces
    directory: RunDirectory
    prebuilt: Prebuilt = dataclasses.field(default_factory=Prebuilt, compare=False)
    """Environments that this process has already built. A context that travels to other processes has none."""

    @property
    def num_envs(self) -> int:
        """The environments that each actor steps together."""
        return self.options.num_envs or 1

    def training_environments(self, env_seeds: Sequence[int]) -> EnvironmentBatch:
        """An actor's environments, one for each seed. The caller closes them."""
        return self.prebuilt.take("training", env_seeds) or environments.make_environments(
            self.experiment, env_seeds, self.spaces, workers=environments.workers_of(self.options)
        )

    def evaluation_environments(self, env_seeds: Sequence[int]) -> EnvironmentBatch:
        """An evaluator's environments, one for each seed. The caller closes them."""
        return self.prebuilt.take("evaluation", env_seeds) or environments.make_evaluation_environments(
            self.experiment, env_seeds, self.spaces, environments.workers_of(self.options)
        )


def build_environments(
    experiment: Experiment, options: RunOptions, directory: RunDirectory, resume: bool
) -> RunContext:
    """Builds a run's first environments, to learn their spaces. It writes nothing. The caller closes `prebuilt`."""
    if not experiment.has_environment:
        options = held_out.with_evaluations(experiment, options)
        return RunContext(experiment, options, held_out.spaces_of_data(experiment), directory)
    _require_a_copy_for_each_worker(options)
    saved_spaces = recording.spaces_of(RunRecord.read(directory)) if resume and directory.holds_run() else None
    with logging_to(logging.StreamHandler()):  # Its thread keeps this destination: the run's log does not exist yet.
        doing = "the environment is being built or reset"
        watchdog = Watchdog(lambda: None, lambda: doing, options.stall_seconds, Stop())
    prebuilt = Prebuilt(options)
    with contextlib.closing(watchdog), contextlib.ExitStack() as on_refusal:
        on_refusal.callback(prebuilt.close)
        start = directory.checkpoints.newest_counts().actor_steps if saved_spaces else 0
        spaces = _prebuild(experiment, options, saved_spaces, start, prebuilt)
        if options.competitive and len(spaces.agents) < 2:
            raise UsageError(f"only several agents that act at once have sides.\nLeave out {spelled('competitive')}.")
        _require_opponents_for_their_options(experiment, options, spaces)
        if acme_compat.traits_of(experiment.builder).on_policy:
            if prebuilt.vector_size:  # The size of its rollouts follows this.
                options = dataclasses.replace(options, num_envs=prebuilt.vector_size)
            if not start:
                require_a_whole_rollout(experiment, options)
        on_refusal.pop_all()
    return RunContext(experiment, options, spaces, directory, prebuilt)


def _prebuild(
    experiment: Experiment, options: RunOptions, saved: Spaces | None, start: int, prebuilt: Prebuilt
) -> Spaces:
    """Builds the environments that this process will use or, if it uses none, one to look at. Returns their spaces."""
    size = options.num_envs or 1
    evaluation_seeds = seeds.derive(experiment.seed, seeds.EVALUATOR, min(size, options.eval_episodes), start)
    acts_here = options.is_one_process and not experiment.is_offline
    evaluates_here = (options.is_one_process or options.launcher == "manual") and options.eval_episodes > 0
    if acts_here:
        spaces = prebuilt.build("training", experiment, seeds.derive(experiment.seed, 0, size, start), saved).spaces
        if evaluates_here and not options.share_environment:
            prebuilt.build_for_evaluation(experiment, evaluation_seeds, spaces)
        return spaces
    if evaluates_here and not experiment.eval_environment_factory:
        batch = prebuilt.build("evaluation", experiment, evaluation_seeds, saved)
        batch.seed(evaluation_seeds)  # A reset made by now would lack the normalisers' statistics of training.
        return batch.spaces
    return environments.probe_spaces(experiment, saved, prebuilt)


def _require_a_copy_for_each_worker(options: RunOptions) -> None:
    """The number of environments shapes a run's results, so it does not follow the number of workers."""
    size = options.num_envs or 1
    if options.env_workers > size:
        raise UsageError(
            f"there are {options.env_workers} environment workers, but only {size} environment"
            f"{'s' if size > 1 else ''} to divide among them.\n"
            f"Raise {spelled('num_envs')} to {options.env_workers}, or lower {spelled('env_workers')}."
        )


def _require_opponents_for_their_options(experiment: Experiment, options: RunOptions, spaces: Spaces) -> None:
    if spaces.players and not experiment.is_offline:
        return
    for name in SELF_PLAY_OPTIONS:
        if getattr(options, name) != getattr(RunOptions(), name):
            raise UsageError(
                f"{name} has no effect, as this run is not self-play in a turn-based game.\nLeave out {spelled(name)}."
            )


def require_a_whole_rollout(experiment: Experiment, options: RunOptions) -> None:
    """Refuses an on-policy run that would end within its first rollout, as its steps could never be used."""
    config = acme_compat.config_of(experiment.builder)
    if not isinstance(config, LearnerConfig):
        return
    needed = config.steps_before_learning((options.num_envs or 1) * options.num_actors)
    if experiment.budget < needed:
        raise UsageError(
            f"this run would make no update, as a rollout has {needed:,} steps and the run has {experiment.budget:,}.\n"
            f"Raise {spelled('max_num_actor_steps')}, or lower {spelled('num_envs')} or {spelled('unroll_length')}."
        )
