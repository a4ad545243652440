"""Moved to `request`."""

from acmekit.cli.request import WRAPPER_HELP, Request, make_parser, read_request
from acmekit.config.files import environment_argument

__all__ = ["WRAPPER_HELP", "Request", "environment_argument", "make_parser", "read_request"]
