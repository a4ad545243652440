"""`acmekit serve`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from acmekit import settings
from acmekit.cli.nodes import prepare_process, run_in_terminal
from acmekit.cli.parser import Parser
from acmekit.launch import manual
from acmekit.replay.engine import EngineName
from acmekit.runs import RunDirectory
from acmekit.runs.options import CONNECT_SECONDS, LISTEN_ALL_HELP
from acmekit.settings import setting


@dataclasses.dataclass(frozen=True)
class _Options:
    port: int | None = setting(None, "The port to listen on. With none, a free one.", minimum=1, maximum=65_535)
    fallback: str | None = setting(None, "A run or a snapshot to start from, while this run has no snapshot.")
    listen_all: bool = setting(False, LISTEN_ALL_HELP)
    replay: EngineName | None = setting(None, "The replay engine. With none, that of the run.")
    connect_seconds: float = setting(CONNECT_SECONDS, "How long to wait for the learner to start.", above=0)


def main(arguments: Sequence[str]) -> int:
    """Runs the replay node, and returns the exit status."""
    parser = Parser("serve")
    parser.add_argument("directory", metavar="DIR", help="the run directory, which `acmekit learn` is given as --out")
    parser.add_settings("replay", settings.describe(_Options))
    parsed, given = parser.parse(arguments)
    options, directory = _Options(**given), RunDirectory(parsed.directory)
    fallback = Path(options.fallback).expanduser() if options.fallback else None
    prepare_process("replay")
    return run_in_terminal(
        lambda stop: manual.serve(
            directory, stop, options.port, fallback, options.listen_all, options.replay, options.connect_seconds
        )
    )
