"""`acmekit restore`: brings back a run that was overwritten."""

from collections.abc import Sequence

from acmekit.cli.parser import Parser
from acmekit.runs.rollback import restore


def main(arguments: Sequence[str]) -> int:
    parser = Parser("restore")
    parser.add_argument(
        "directory", metavar="DIR", help="The run directory, or one of the runs in its .overwritten-runs/."
    )
    parsed, _ = parser.parse(arguments)
    directory, displaced = restore(parsed.directory)
    if displaced:
        print(f"the run that was there is kept in {displaced}, until training next finishes in {directory}")
    print(f"restored: {directory}")
    return 0
