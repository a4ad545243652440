"""`acmekit learn`."""

from collections.abc import Sequence

from acmekit.cli.layering import make_parser
from acmekit.cli.training import read_training_request, train


def main(arguments: Sequence[str]) -> int:
    """Runs the learner node, and returns the exit status."""
    parser = make_parser("learn")
    request = read_training_request(parser, arguments)
    if request.arguments.out is None:
        parser.error("give --out, the directory that `acmekit serve` was given")
    options = request.options | {"launcher": "manual"}
    return train(request.experiment, request.arguments.out, request.arguments.resume, options, **request.own)
