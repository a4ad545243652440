"""`acmekit serve`."""

import functools
from collections.abc import Sequence

from acmekit import settings
from acmekit.cli.parser import Parser
from acmekit.launch import manual, placement
from acmekit.runs import RunDirectory


def main(arguments: Sequence[str]) -> int:
    parser = Parser("serve")
    parser.add_argument("directory", metavar="DIR", help="the run directory, which `acmekit learn` is given as --out")
    parser.add_settings("replay", settings.describe(manual.ServeOptions))
    parsed, given = parser.parse(arguments)
    serve = functools.partial(manual.serve, RunDirectory(parsed.directory), manual.ServeOptions(**given))
    placement.prepare_process("replay")
    return manual.run_in_terminal(serve)
