"""What `train`, `resume` and `learn` share."""

import dataclasses
import logging
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from acmekit import settings
from acmekit.cli.layering import Request, read_request
from acmekit.cli.parser import Parser
from acmekit.errors import Interrupted
from acmekit.launch.runner import carry_out
from acmekit.runs import RunDirectory
from acmekit.runs.summary import how_it_ended
from acmekit.settings import as_flag, setting
from acmekit.training.experiment import Experiment

_log = logging.getLogger(__name__)

_DECAYS = ("learning_rate_decay_updates", "learning_rate_decay_steps")


@dataclasses.dataclass(frozen=True)
class _Options:
    overwrite: bool = setting(False, "Replace the run in --out. Your other files there stay.")


def read_training_request(parser: Parser, arguments: Sequence[str]) -> Request:
    """Reads a command line that also takes --out and --resume, and says which preset it uses."""
    parser.add_argument("--out", metavar="DIR", help="The run directory. [a new one under runs/]")
    parser.add_argument(
        "--resume", action="store_true", help="Continue the run in --out, or start it if there is none."
    )
    request = read_request(parser, arguments, own=settings.describe(_Options))
    out = request.arguments.out
    if request.arguments.resume and out and RunDirectory(out).holds_run():
        return request._replace(options=request.given_options())
    if request.preset and request.options.get("progress", True):
        print(f"using the preset {request.preset}", file=sys.stderr)
    _warn_of_early_decay(request)
    return request


def _warn_of_early_decay(request: Request) -> None:
    """A preset's learning rate has nearly gone by the end of the preset's own steps."""
    preset = request.preset_values
    name = next((name for name in _DECAYS if preset.get(name)), None)
    steps = preset.get("steps")
    if not (steps and name) or request.given.intersection(_DECAYS):
        return
    factor = request.experiment.max_num_actor_steps / steps
    if factor >= 2:
        _log.warning(
            f"the preset's learning rate falls to 1% within about {steps:,} steps; to spread that over this run, give "
            f"{as_flag(name)} {round(preset[name] * factor)}"
        )


def train(
    experiment: Experiment, out: str | Path | None, resume: bool, options: Mapping[str, object], overwrite: bool = False
) -> int:
    """Trains, prints how it ended, and returns the exit status. The arguments are those of `run`."""
    exit_status = 0
    try:
        result = carry_out(experiment, out, resume, overwrite, options)
    except Interrupted as interrupted:
        result = interrupted.result
        exit_status = int(interrupted.code or 1)
    print(how_it_ended(result, experiment.is_offline))
    if result.status == "stopped":
        print(f"to continue: acmekit resume {shlex.quote(result.out)}")
    elif result.eval_return is not None:
        print(f"evaluation return: {result.eval_return:,.2f}")
    print(f"run: {result.out}")
    return exit_status
