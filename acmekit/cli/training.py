"""Moved to `commands.train`."""

from acmekit.cli.commands import train as command
from acmekit.cli.commands.train import train
from acmekit.config.layers import Layer

__all__ = ["read_training_request", "train"]


def read_training_request(parser, arguments):
    request = command.read_training_request(parser, arguments)
    return request._replace(resolved=request.resolved._replace(values=Layer()))
