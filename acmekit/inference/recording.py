"""Writes episodes of a run's policy as a data set."""

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from acmekit import privacy
from acmekit.config.experiment import Experiment
from acmekit.data import layout, writing
from acmekit.envs import EnvironmentBatch
from acmekit.envs.task_values import TaskValues
from acmekit.errors import UsageError
from acmekit.inference.evaluation import PlayOptions
from acmekit.inference.loading import using_run
from acmekit.inference.recording_batch import RecordingBatch
from acmekit.runs import RunDirectory
from acmekit.runs.config import RunConfig
from acmekit.settings import setting, spelled
from acmekit.training import seeds
from acmekit.training.environments import make_evaluation_environments
from acmekit.training.evaluator import Evaluator
from acmekit.training.recording import spaces_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecordingOptions(PlayOptions):
    """The keyword arguments of `record`, which are the flags of `acmekit record`."""

    episodes: int = setting(10, "Episodes that the policy plays.", minimum=0)
    seed: int = setting(0, "Seeds the environment, and any random or sampled actions.", minimum=0)
    random_episodes: int = setting(0, "Further episodes, of uniformly random actions.", minimum=0)


def record(
    run: str | os.PathLike[str], out: str | os.PathLike[str], experiment: Experiment | None = None, **options: Any
) -> dict[str, dict[str, float]]:
    """Writes episodes of a run's policy as a data set, as `acmekit record` does.

    Args:
        run: The run directory.
        out: The data set's new directory.
        experiment: Supplies code that cannot be imported, as for `load_policy`.
        **options: `episodes`, `random_episodes`, `seed`, `best`, `step`, `sample` and `eval_max_steps`.

    Returns:
        The figures of the "policy" episodes and of the "random" ones, where there are any.
    """
    chosen, folder, directory = RecordingOptions(**options), Path(out).expanduser().resolve(), RunDirectory(run)
    if not chosen.episodes + chosen.random_episodes:
        raise UsageError(f"there would be no episode in the data set.\nRaise {spelled('episodes')}.")
    layout.require_minari()
    writing.require_free(folder)
    config = RunConfig.read(directory)
    if spaces_of(config).agents:
        raise UsageError("this run has several agents, but Minari's format holds the episodes of one.")
    own_seeds = seeds.derive(chosen.seed, seeds.RECORD_COMMAND)
    max_steps = chosen.eval_max_steps or config.options.eval_max_steps
    figures = {}
    with (
        using_run(directory, experiment, chosen.best, chosen.step, chosen.sample, "always") as trained,
        contextlib.closing(make_evaluation_environments(trained.experiment, own_seeds, trained.spaces)) as batch,
    ):
        task_values = TaskValues(batch.originals[0], batch.spaces)
        description = {"algorithm_name": config.builder.label, **_env_spec(batch)}
        with writing.writing(folder, task_values.spaces, description) as add:
            recorder = RecordingBatch(batch, task_values, add, own_seeds[0])
            evaluator = Evaluator(recorder, trained.agent, own_seeds[0], max_steps)
            for kind, count in {"policy": chosen.episodes, "random": chosen.random_episodes}.items():
                if count:
                    recorder.acts_at_random = kind == "random"
                    figures[kind] = evaluator.evaluate(trained.variables, count, lambda: None, chosen.sample)
            recorder.finish()
    return figures


def _env_spec(batch: EnvironmentBatch) -> dict[str, str]:
    """The entry from which Minari can build the environment again, unless an argument in it could be a secret.

    An environment with normalisers has none, as the data set holds the values beneath them.
    """
    spec = getattr(batch.originals[0], "spec", None)
    if not isinstance(spec, EnvSpec) or batch.normalisers.statistics():
        return {}
    registered = gymnasium.registry.get(spec.id)
    published = registered.kwargs if registered and str(registered.entry_point).startswith("gymnasium.") else {}
    values = [each for name, each in spec.kwargs.items() if not (isinstance(each, str) and each == published.get(name))]
    values += [each for wrapper in spec.additional_wrappers for each in (wrapper.kwargs or {}).values()]
    try:
        return {"env_spec": spec.to_json()} if privacy.is_shareable(values) else {}
    except (TypeError, ValueError):  # It holds a function.
        return {}
