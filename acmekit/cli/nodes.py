"""What `serve` and `act` share."""

import contextlib
import logging
from collections.abc import Callable

from acmekit.distributed.placement import confine
from acmekit.system.devices import dispatch_synchronously
from acmekit.system.logs import logging_to
from acmekit.system.stopping import Stop, Stopped


def prepare_process(name: str) -> None:
    """Sets this process up for a node of this kind. It must come before JAX computes anything."""
    confine(name)
    dispatch_synchronously()


def run_in_terminal(work: Callable[[Stop], None]) -> int:
    """Does a node's work, with its notices on standard error, and returns the exit status."""
    stop = Stop()
    with contextlib.suppress(Stopped), stop.on_signals(), logging_to(logging.StreamHandler()):
        work(stop)
    return 128 + stop.signal_number if stop.signal_number else 0
