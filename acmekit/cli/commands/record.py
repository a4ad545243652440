"""`acmekit record`."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

from gymnasium.envs.registration import EnvSpec

from acmekit import settings
from acmekit.cli.parser import Parser
from acmekit.data import layout, writing
from acmekit.errors import UsageError
from acmekit.inference.loading import load_variables
from acmekit.inference.recording import RecordingBatch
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

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Options:
    episodes: int = setting(10, "Episodes that the policy plays.", minimum=0)
    random_episodes: int = setting(0, "Further episodes, of uniformly random actions.", minimum=0)
    seed: int = setting(0, "Seeds the environment and the random actions.", minimum=0)
    best: bool = setting(False, "Use the weights of the best evaluation, not the final ones.")
    eval_max_steps: int | None = setting(
        None, "Steps after which an episode is cut off. With none, the run's.", minimum=1
    )


def main(arguments: Sequence[str]) -> int:
    """Writes episodes of a run's policy as a data set, and returns the exit status."""
    parser = Parser("record")
    parser.add_argument("directory", metavar="RUN")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="The data set's new directory.")
    parser.add_settings("recording", settings.describe(_Options))
    parsed, given = parser.parse(arguments)
    options, out = _Options(**given), parsed.out.expanduser().resolve()
    if not options.episodes + options.random_episodes:
        raise UsageError("there would be no episode in the data set.\nRaise --episodes.")
    layout.require_minari()
    writing.require_free(out)
    stay_off_the_gpu()
    dispatch_synchronously()
    with logging_to(logging.StreamHandler()):
        lines = _record(RunDirectory(parsed.directory), out, options)
    print(*lines, f"data set: {out}", sep="\n")
    return 0


def _record(directory: RunDirectory, out: Path, options: _Options) -> list[str]:
    """Writes the data set, and returns a line for each kind of episode in it."""
    config = RunConfig.read(directory)
    spaces = recording.spaces_of(config)
    if spaces.agents:
        raise UsageError("this run has several agents, but Minari's format holds the episodes of one.")
    variables = load_variables(directory, options.best)
    if variables.normalisers:
        _log.warning(
            "this environment's wrappers normalise by the statistics of this run, so the data set holds values that "
            "another run's environment will not give. For an agent to learn from it, train without those wrappers."
        )
    experiment = recording.rebuild(directory)
    own_seeds = seeds.derive(options.seed, seeds.RECORD_COMMAND)
    max_steps = options.eval_max_steps or config.options.eval_max_steps
    lines = []
    with contextlib.closing(make_evaluation_environments(experiment, own_seeds, spaces)) as batch:
        description = {"algorithm_name": config.builder.name.removesuffix("Builder"), **_env_spec(batch.originals[0])}
        with writing.writing(out, spaces, description) as add:
            recorder = RecordingBatch(batch, add, own_seeds[0])
            evaluator = Evaluator(recorder, BoundBuilder(experiment, spaces), own_seeds[0], max_steps)
            for count, is_random in ((options.episodes, False), (options.random_episodes, True)):
                if count:
                    recorder.acts_at_random = is_random
                    result = evaluator.evaluate(variables, count, lambda: None)
                    lines.append(
                        f"{count:,} episodes of {'random actions' if is_random else 'the policy'}: "
                        f"return {result['return_mean']:,.2f} ± {result['return_std']:,.2f}"
                    )
            recorder.finish()
    return lines


def _env_spec(environment: object) -> dict[str, str]:
    """The entry from which Minari can build the environment again, if Gymnasium can write one."""
    spec = getattr(environment, "spec", None)
    try:
        return {"env_spec": spec.to_json()} if isinstance(spec, EnvSpec) else {}
    except (TypeError, ValueError):  # It holds a function.
        return {}
