"""`acmekit serve`."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from acmekit import settings
from acmekit.cli.parser import Parser
from acmekit.launch import manual
from acmekit.launch.monitor import logging_to
from acmekit.launch.nodes.host import confine
from acmekit.launch.stopping import Stop, Stopped
from acmekit.runs import RunDirectory
from acmekit.settings import setting


@dataclasses.dataclass(frozen=True)
class _Options:
    port: int | None = setting(None, "The port to listen on. With none, a free one.", minimum=1, maximum=65_535)
    fallback: str | None = setting(None, "A run or Reverb checkpoint to start from, while this run has no snapshot.")
    listen_all: bool = setting(False, "Open replay to other hosts. Reverb has no authentication.")


def main(arguments: Sequence[str]) -> int:
    parser = Parser("serve")
    parser.add_argument("directory", metavar="DIR", help="the run directory, which `acmekit learn` is given as --out")
    parser.add_settings("replay", settings.describe(_Options))
    parsed, given = parser.parse(arguments)
    options, directory = _Options(**given), RunDirectory(parsed.directory)
    fallback = Path(options.fallback).expanduser() if options.fallback else None
    return run_node("replay", lambda stop: manual.serve(directory, stop, options.port, fallback, options.listen_all))


def run_node(name: str, work: Callable[[Stop], None]) -> int:
    """Runs a node that logs to standard error, and returns its exit status."""
    confine(name)
    stop = Stop()
    with contextlib.suppress(Stopped), stop.on_signals(), logging_to(logging.StreamHandler()):
        work(stop)
    return 128 + stop.signal_number if stop.signal_number else 0
