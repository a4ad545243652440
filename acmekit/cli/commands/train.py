"""`acmekit train`."""

import shlex
import sys
from collections.abc import Callable, Sequence

from acmekit.cli.parser import Parser
from acmekit.cli.request import Request, make_parser, read_request
from acmekit.errors import Interrupted
from acmekit.launch import RunResult, run


def main(arguments: Sequence[str]) -> int:
    request = read_training_request(make_parser("train"), arguments)
    return report(
        lambda: run(request.experiment, request.arguments.out, resume=request.arguments.resume, **request.options)
    )


def read_training_request(parser: Parser, arguments: Sequence[str]) -> Request:
    parser.add_argument("--out", metavar="DIR", help="The run directory. [a new one under runs/]")
    parser.add_argument(
        "--resume", action="store_true", help="Continue the run in --out, or start it if there is none."
    )
    request = read_request(parser, arguments)
    if request.preset and request.options.get("progress", True):
        print(f"using the preset {request.preset}", file=sys.stderr)
    return request


def report(train: Callable[[], RunResult]) -> int:
    """Trains, prints how it ended, and returns the exit status."""
    status = 0
    try:
        result = train()
    except Interrupted as interrupted:
        result, status = interrupted.result, int(interrupted.code or 1)
    print(
        f"{result.status} at {result.actor_steps:,} steps and {result.learner_steps:,} updates, "
        f"after {result.train_seconds:,.0f} s ({result.steps_per_second:,.0f} steps/s)"
    )
    if result.status == "stopped":
        print(f"to continue: acmekit resume {shlex.quote(result.out)}")
    elif result.eval_return is not None:
        print(f"evaluation return: {result.eval_return:,.2f}")
    print(f"run: {result.out}")
    return status
