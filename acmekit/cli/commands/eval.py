"""`acmekit eval`."""

import contextlib
import dataclasses
import json
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import imageio
import numpy as np

from acmekit import settings
from acmekit.cli.parser import Parser
from acmekit.envs import EnvironmentBatch, Spaces
from acmekit.envs.factories import with_render_mode
from acmekit.errors import FactoryError, UsageError
from acmekit.inference.loading import load_variables
from acmekit.runs import RunDirectory
from acmekit.runs.config import RunConfig
from acmekit.runs.logs import logging_to
from acmekit.settings import setting
from acmekit.system.devices import stay_off_the_gpu
from acmekit.system.dispatch import dispatch_synchronously
from acmekit.training import recording, seeds
from acmekit.training.bound_builder import BoundBuilder
from acmekit.training.environments import make_evaluation_environments
from acmekit.training.evaluator import Evaluator
from acmekit.training.experiment import Experiment

_FRAMES_PER_SECOND = 30


@dataclasses.dataclass(frozen=True)
class _Options:
    episodes: int = setting(10, "Episodes to play.", minimum=1)
    seed: int = setting(0, "Seeds the environment.", minimum=0)
    best: bool = setting(False, "Use the weights of the best evaluation, not the final ones.")
    eval_max_steps: int | None = setting(
        None, "Steps after which an episode is cut off. With none, the run's.", minimum=1
    )
    json: bool = setting(False, "Print one JSON object.")
    video: str | None = setting(None, "Record the episodes in this .mp4 or .gif file.")


def main(arguments: Sequence[str]) -> int:
    """Plays episodes with a run's policy, and returns the exit status."""
    parser = Parser("eval")
    parser.add_argument("directory", metavar="DIR")
    parser.add_settings("evaluation", settings.describe(_Options))
    parsed, given = parser.parse(arguments)
    options, directory = _Options(**given), RunDirectory(parsed.directory)
    stay_off_the_gpu()
    dispatch_synchronously()
    # What users' environments print must not spoil the JSON.
    with contextlib.redirect_stdout(sys.stderr), logging_to(logging.StreamHandler()):
        config = RunConfig.read(directory)
        variables = load_variables(directory, options.best)
        experiment = recording.rebuild(directory)
        spaces = recording.spaces_of(config)
        agent = BoundBuilder(experiment, spaces)
        # A stream apart from those of training, so that these episodes are new to the policy whatever the seed.
        own_seeds = seeds.derive(options.seed, seeds.EVAL_COMMAND)
        make = _make_for_video if options.video else make_evaluation_environments
        max_steps = options.eval_max_steps or config.options.eval_max_steps
        evaluator = Evaluator(make(experiment, own_seeds, spaces), agent, own_seeds[0], max_steps)
        with contextlib.closing(evaluator), _filming(options.video, evaluator.environments) as on_step:
            result = evaluator.evaluate(variables, options.episodes, on_step)
    if options.json:
        print(json.dumps({name: value if np.isfinite(value) else None for name, value in result.items()}))
    else:
        unit = "update" if config.offline else "step"
        print(
            f"return {result['return_mean']:,.2f} ± {result['return_std']:,.2f} over {options.episodes:,} episodes, "
            f"with the weights of {unit} {variables.counts().position(config.offline):,}"
        )
    return 0


def _make_for_video(experiment: Experiment, own_seeds: Sequence[int], spaces: Spaces) -> EnvironmentBatch:
    """Environments that were asked for frames when they were built, if they take a `render_mode`."""
    factory = experiment.eval_environment_factory or experiment.environment_factory
    if drawing := with_render_mode(factory):
        with contextlib.suppress(FactoryError):
            asking = dataclasses.replace(experiment, eval_environment_factory=drawing)
            return make_evaluation_environments(asking, own_seeds, spaces)
    return make_evaluation_environments(experiment, own_seeds, spaces)


@contextlib.contextmanager
def _filming(name: str | None, environments: EnvironmentBatch) -> Iterator[Callable[[], None]]:
    """Yields a function that adds the current frame to the video of this name, if there is one."""
    if name is None:
        yield lambda: None
        return
    path = Path(name).expanduser().absolute()
    formats: dict[str, dict[str, float]] = {
        ".mp4": {"fps": _FRAMES_PER_SECOND, "macro_block_size": 2},
        ".gif": {"duration": 1000 / _FRAMES_PER_SECOND},
    }
    if path.suffix.lower() not in formats:
        raise UsageError(f"cannot tell the video format of {name}.\nIts name must end in .mp4 or .gif.")
    environments.reset()
    if not isinstance(environments.render(), np.ndarray):
        raise UsageError("this environment draws no frames.\nGive it a render() for the render mode 'rgb_array'.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}.") from None
    # Otherwise ffmpeg is started by a fork that runs Python, which can hang beside JAX's threads.
    os.environ.setdefault("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1")
    with imageio.get_writer(path, **formats[path.suffix.lower()]) as writer:
        writer.append_data(environments.render())
        yield lambda: writer.append_data(environments.render())
    print(f"video: {path}")
