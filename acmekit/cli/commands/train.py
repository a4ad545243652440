"""`acmekit train`, and what `resume` and `learn` share with it."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from acmekit import settings
from acmekit.cli.parser import Parser
from acmekit.cli.request import Request, make_parser, read_request
from acmekit.config.experiment import Experiment
from acmekit.errors import Interrupted
from acmekit.launch.runner import run
from acmekit.runs import RunDirectory
from acmekit.runs.summary import evaluation_lines, how_it_ended, stop_message
from acmekit.settings import setting


@dataclasses.dataclass(frozen=True)
class _Options:
    overwrite: bool = setting(False, "Replace the run in --out. Your other files there stay.")


def main(arguments: Sequence[str]) -> int:
    """Trains an agent, and returns the exit status."""
    request = read_training_request(make_parser("train"), arguments)
    return train(request.experiment, request.arguments.out, request.arguments.resume, {}, **request.own)


def read_training_request(parser: Parser, arguments: Sequence[str]) -> Request:
    """Reads a command line that also takes --out and --resume, and says which preset it uses."""
    parser.add_argument("--out", metavar="DIR", help="The run directory. [a new one under runs/]")
    parser.add_argument(
        "--resume", action="store_true", help="Continue the run in --out, or start it if there is none."
    )
    request = read_request(parser, arguments, own=settings.describe(_Options))
    if request.resolved.preset and request.resolved.options.progress and not request.saved:
        print(f"using the preset {request.resolved.preset}", file=sys.stderr)
    return request


def train(
    experiment: Experiment, out: str | Path | None, resume: bool, options: Mapping[str, Any], overwrite: bool = False
) -> int:
    """Trains, prints how it ended, and returns the exit status. The arguments are those of `run`."""
    exit_status = 0
    try:
        result = run(experiment, out, resume=resume, overwrite=overwrite, **options)
    except Interrupted as interrupted:
        result = interrupted.result
        exit_status = int(interrupted.code or 1)
    print(how_it_ended(result, experiment.is_offline))
    if result.status == "stopped":
        print(stop_message(RunDirectory(result.out)))
    else:
        for line in evaluation_lines(result):
            print(line)
    print(f"run: {result.out}")
    return exit_status
