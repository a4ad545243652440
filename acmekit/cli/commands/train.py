"""`acmekit train`."""

from collections.abc import Sequence

from acmekit.cli.layering import make_parser
from acmekit.cli.training import read_training_request, train


def main(arguments: Sequence[str]) -> int:
    """Trains an agent, and returns the exit status."""
    request = read_training_request(make_parser("train"), arguments)
    return train(request.experiment, request.arguments.out, request.arguments.resume, request.options, **request.own)
