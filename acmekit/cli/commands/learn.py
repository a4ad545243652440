"""`acmekit learn`."""

from collections.abc import Sequence

from acmekit.cli.commands.train import read_training_request, train
from acmekit.cli.request import make_parser


def main(arguments: Sequence[str]) -> int:
    parser = make_parser("learn")
    request = read_training_request(parser, arguments)
    if request.arguments.out is None:
        parser.error("give --out, the directory that `acmekit serve` was given")
    options = {"launcher": "manual"}
    return train(request.experiment, request.arguments.out, request.arguments.resume, options, **request.own)
