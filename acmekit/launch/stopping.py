"""Requests to stop, from signals or from another node."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_UNWINDING_SECONDS = 10.0


class Stopped(BaseException):
    """Unwinds a node that was asked to stop. Users' `except Exception` does not catch it."""


class Stop:
    """A flag that a signal handler can set; `threading.Event` would take a lock that its thread may hold."""

    def __init__(self) -> None:
        self.requested_at: float | None = None
        self.signal_number: int | None = None
        self._is_unwinding = False
        self.is_protected = False
        """Whether the main thread is in the middle of work that a repeated signal must not break into."""

    def __bool__(self) -> bool:
        return self.requested_at is not None

    def request(self) -> None:
        self.requested_at = self.requested_at or time.monotonic()

    def overdue(self, seconds: float) -> bool:
        return self.requested_at is not None and time.monotonic() - self.requested_at > seconds

    def check(self) -> None:
        if self:
            self._is_unwinding = True
            raise Stopped

    def sleep(self, seconds: float) -> None:
        """Raises `Stopped` instead when there is a request."""
        self.check()
        time.sleep(seconds)

    @contextlib.contextmanager
    def protected(self) -> Iterator[None]:
        before, self.is_protected = self.is_protected, True
        try:
            yield
        finally:
            self.is_protected = before

    @contextlib.contextmanager
    def on_signals(self) -> Iterator[None]:
        """The first SIGINT or SIGTERM requests a stop. A later one breaks into a call that does not return."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = [signal.signal(number, self._handle) for number in _SIGNALS]
        try:
            yield
        finally:
            for number, handler in zip(_SIGNALS, previous, strict=True):
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, _: Any) -> None:
        # `make` and `timeout` pass on a signal that their whole process group has received already.
        is_repeat = self.overdue(_UNWINDING_SECONDS if self._is_unwinding else 0.5)
        self.signal_number = self.signal_number or number
        self.request()
        if is_repeat and not self.is_protected:
            self.check()
