"""A node's connection to replay."""

import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from acmekit import replay
from acmekit.errors import RunError
from acmekit.launch.experiment import RunOptions
from acmekit.launch.stopping import Stop
from acmekit.replay.server import is_listening, unreachable
from acmekit.runs import RunDirectory

_log = logging.getLogger(__name__)

ADDRESS_FILE = "nodes/address"
_REPORT_SECONDS = 20.0


class Moved(Exception):
    """Replay now runs at another address."""


class Finished(Exception):
    """The run has ended, so there is nothing to connect to."""


@dataclasses.dataclass(frozen=True)
class Finder:
    """Where replay may be: at fixed addresses, or at those that it last wrote into a run directory."""

    seconds: float
    fixed: tuple[str, ...] = ()
    directory: RunDirectory | None = None

    @classmethod
    def of(cls, options: RunOptions, directory: RunDirectory | None) -> "Finder":
        if options.address:
            return cls(options.connect_seconds or 30, (options.address,))
        return cls(options.connect_seconds or 600, directory=directory)

    def candidates(self) -> list[str]:
        return self.directory.read(ADDRESS_FILE).get("addresses", []) if self.directory else list(self.fixed)

    def is_finished(self) -> bool:
        return self.directory is not None and self.directory.read("summary").get("status") == "finished"

    def find(self, stop: Stop) -> str:
        started = reported = time.monotonic()
        while not (found := next(filter(is_listening, candidates := self.candidates()), None)):
            if self.is_finished():
                raise Finished
            place = " or ".join(candidates) or f"the address that `acmekit serve` writes into {self.directory}"
            if time.monotonic() - started > self.seconds:
                raise unreachable(place, self.seconds)
            if time.monotonic() - reported > _REPORT_SECONDS:
                reported = time.monotonic()
                _log.info(f"waiting for replay at {place}")
            stop.sleep(0.1)
        return found


class Link:
    """Makes clients that give up waiting when the node is stopped, or when replay has gone or moved."""

    def __init__(self, finder: Finder, stop: Stop) -> None:
        self.address = finder.find(stop)
        self.is_up = True
        self._finder, self._stop = finder, stop
        self._clients: list[Any] = []
        self._fault: Exception | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="acmekit-link", daemon=True).start()

    def client(self) -> Any:
        client = replay.Client(self.address, self._finder.seconds + 5)
        client.on_wait = self.check
        self._clients.append(client)
        return client

    def check(self) -> None:
        if self._fault:
            raise self._fault
        self._stop.check()

    def is_connected(self) -> bool:
        return is_listening(self.address)

    def _watch(self) -> None:
        heard = time.monotonic()
        while not self._fault and not self._closed.wait(0.5):
            was_up, self.is_up = self.is_up, self.is_connected()
            if self.is_up:
                heard = time.monotonic()
            elif self._finder.is_finished():
                self._fault = Finished()
            elif self.address not in (self._finder.candidates() or [self.address]):
                self._fault = Moved()
            elif time.monotonic() - heard > self._finder.seconds:
                self._fault = unreachable(self.address, self._finder.seconds)
            elif was_up and not self._stop:
                _log.warning(f"replay at {self.address} does not answer; waiting up to {self._finder.seconds:g} s")

    def close(self) -> None:
        self._closed.set()
        self._fault = self._fault or RunError("the connection to replay is closed")
        for client in self._clients:
            client.close()


def while_linked(finder: Finder, stop: Stop, work: Callable[[Link], Any]) -> Any:
    """Does the work, and starts it again whenever replay moves. None when the run turns out to be finished."""
    while True:
        try:
            with contextlib.closing(Link(finder, stop)) as link:
                return work(link)
        except Moved:
            _log.info("replay has moved; connecting again")
        except Finished:
            return None
