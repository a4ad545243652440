"""`acmekit eval`."""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import imageio
import numpy as np

from acmekit import settings
from acmekit.cli.parser import Parser
from acmekit.envs import EnvironmentBatch
from acmekit.errors import UsageError
from acmekit.launch import record
from acmekit.launch.agent import Agent, seeds
from acmekit.launch.evaluation import Evaluator
from acmekit.launch.loading import load_variables
from acmekit.runs import RunDirectory
from acmekit.settings import setting

# Apart from the streams of training, so that these episodes are new to the policy whatever the seed.
_STREAM = -5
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
    parser = Parser("eval")
    parser.add_argument("directory", metavar="DIR")
    parser.add_settings("evaluation", settings.describe(_Options))
    parsed, given = parser.parse(arguments)
    options, directory = _Options(**given), RunDirectory(parsed.directory)
    with contextlib.redirect_stdout(sys.stderr):  # What users' environments print must not spoil the JSON.
        config, variables = directory.config(), load_variables(directory, options.best)
        experiment = record.rebuild(directory)
        max_steps = options.eval_max_steps or config["options"]["eval_max_steps"]
        evaluator = Evaluator(
            experiment, Agent(experiment, record.spaces_of(config)), seeds(options.seed, _STREAM), max_steps
        )
        with contextlib.closing(evaluator), _recording(options.video, evaluator.environments) as on_step:
            result = evaluator.evaluate(variables.policy, variables.counts(), options.episodes, on_step)
    if options.json:
        print(json.dumps({name: value if np.isfinite(value) else None for name, value in result.items()}))
    else:
        print(
            f"return {result['return_mean']:,.2f} ± {result['return_std']:,.2f} over {options.episodes:,} episodes, "
            f"with the weights of step {variables.counts().actor_steps:,}"
        )
    return 0


@contextlib.contextmanager
def _recording(name: str | None, environments: EnvironmentBatch) -> Iterator[Callable[[], None]]:
    if name is None:
        yield lambda: None
        return
    path = Path(name).expanduser().absolute()
    formats: dict[str, dict[str, Any]] = {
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
    with imageio.get_writer(path, **formats[path.suffix.lower()]) as writer:
        writer.append_data(environments.render())
        yield lambda: writer.append_data(environments.render())
    print(f"video: {path}")
