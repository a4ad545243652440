"""Plays episodes with a run's policy, on its own task or a changed one."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from acmekit.config.experiment import Experiment
from acmekit.config.layers import as_wrappers
from acmekit.envs import EnvironmentBatch, Spaces
from acmekit.envs.factories import with_arguments, with_render_mode
from acmekit.envs.running_statistics import Statistics, normalises_observations
from acmekit.errors import FactoryError, UsageError
from acmekit.inference.loading import SAMPLE_HELP, STEP_HELP, using_run
from acmekit.inference.video import filming
from acmekit.runs import RunDirectory
from acmekit.runs.config import RunConfig
from acmekit.settings import Settings, setting
from acmekit.training import seeds
from acmekit.training.environments import make_evaluation_environments
from acmekit.training.evaluator import Evaluator


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlayOptions(Settings):
    """What evaluating and recording share."""

    episodes: int = setting(10, "Episodes to play.", minimum=1)
    seed: int = setting(0, "Seeds the environment, and any sampled actions.", minimum=0)
    best: bool = setting(False, "Use the weights of the best evaluation, not the final ones.")
    step: int | None = setting(None, STEP_HELP, minimum=0)
    sample: bool = setting(False, SAMPLE_HELP)
    eval_max_steps: int | None = setting(
        None, "Steps after which an episode is cut off. With none, the run's.", minimum=1
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluationOptions(PlayOptions):
    """The keyword arguments of `evaluate`, which are the flags of `acmekit eval`."""

    log_info: tuple[str, ...] = setting((), "Entries of each step's info to add up, besides those that the run logged.")
    video: str | None = setting(None, "Record the episodes in this .mp4 or .gif file.")


def evaluate(
    out: str | os.PathLike[str],
    experiment: Experiment | None = None,
    *,
    env_arg: Mapping[str, object] | None = None,
    wrapper: object = (),
    video: str | os.PathLike[str] | None = None,
    **options: Any,
) -> dict[str, float]:
    """Plays episodes with a run's policy, as `acmekit eval` does.

    Args:
        out: The run directory.
        experiment: Supplies code that cannot be imported, as for `load_policy`.
        env_arg: Arguments of the environment, in place of the run's of the same names.
        wrapper: One wrapper or a list of them, put around those of the run.
        video: An .mp4 or .gif file in which to record the episodes.
        **options: `episodes`, `seed`, `best`, `step`, `sample`, `eval_max_steps` and `log_info`.

    Returns:
        `return_mean`, `return_std`, `episodes`, `episodes_cut_off`, the mean of every other episode metric, and the
        `actor_steps` and `learner_steps` of the weights.
    """
    chosen = EvaluationOptions(**options, video=None if video is None else os.fspath(video))
    directory = RunDirectory(out)
    saved = RunConfig.read(directory).options
    if not isinstance(env_arg, Mapping | None):
        raise UsageError(f"env_arg must be a dictionary of names and values, but it is {env_arg!r:.80}.")
    wrappers = as_wrappers(wrapper)  # Before the run's code is in use, as these are the user's files of today.
    # A stream apart from those of training, so that these episodes are new to the policy whatever the seed.
    own_seeds = seeds.derive(chosen.seed, seeds.EVAL_COMMAND)
    make = _make_for_video if chosen.video else make_evaluation_environments
    with using_run(directory, experiment, chosen.best, chosen.step, chosen.sample, "always") as trained:
        evaluator = Evaluator(
            make(_on_changed_task(trained.experiment, env_arg or {}, wrappers), own_seeds, trained.spaces),
            trained.agent,
            own_seeds[0],
            chosen.eval_max_steps or saved.eval_max_steps,
            info_names=list(dict.fromkeys([*saved.log_info, *chosen.log_info])),
        )
        with contextlib.closing(evaluator):
            if wrappers or env_arg:
                _require_same_normalisers(evaluator.environments, trained.variables.normalisers)
            with filming(chosen.video, evaluator.environments) as on_step:
                result = evaluator.evaluate(trained.variables, chosen.episodes, on_step, chosen.sample)
    return result | trained.variables.counts()._asdict()


def _require_same_normalisers(environments: EnvironmentBatch, trained_with: Statistics) -> None:
    if normalises_observations(environments.normalisers.statistics()) != normalises_observations(trained_with):
        raise UsageError(
            "only one of this task and the run's has NormalizeObservation, so the policy would see other units.\n"
            "Leave that wrapper as it was in training."
        )


def _on_changed_task(experiment: Experiment, arguments: Mapping[str, object], wrappers: Sequence[Any]) -> Experiment:
    factory = experiment.eval_environment_factory or experiment.environment_factory
    return dataclasses.replace(
        experiment,
        eval_environment_factory=with_arguments(factory, arguments) if arguments else factory,
        wrappers=(*experiment.wrappers, *wrappers),
    )


def _make_for_video(experiment: Experiment, own_seeds: Sequence[int], spaces: Spaces) -> EnvironmentBatch:
    """Environments that were asked for frames when they were built, if they take a `render_mode`."""
    factory = experiment.eval_environment_factory or experiment.environment_factory
    if drawing := with_render_mode(factory):
        with contextlib.suppress(FactoryError):
            asking = dataclasses.replace(experiment, eval_environment_factory=drawing)
            return make_evaluation_environments(asking, own_seeds, spaces)
    return make_evaluation_environments(experiment, own_seeds, spaces)
