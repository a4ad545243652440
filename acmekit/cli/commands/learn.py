"""`acmekit learn`."""

from collections.abc import Sequence

from acmekit.cli.request import make_parser
from acmekit.cli.train import read_training_request, report
from acmekit.launch import run


def main(arguments: Sequence[str]) -> int:
    parser = make_parser("learn")
    request = read_training_request(parser, arguments)
    if request.arguments.out is None:
        parser.error("give --out, the directory that `acmekit serve` was given")
    options = request.options | {"launcher": "manual"}
    return report(lambda: run(request.experiment, request.arguments.out, resume=request.arguments.resume, **options))
