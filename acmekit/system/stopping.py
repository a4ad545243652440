"""Requests to stop, from signals or from another node."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

from acmekit.system import graces


def ending_signals() -> list[signal.Signals]:
    """SIGTERM, and the SIGHUP of a closed terminal unless it is ignored, as under `nohup`."""
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        return [signal.SIGTERM]
    return [signal.SIGTERM, signal.SIGHUP]


class Signalled(KeyboardInterrupt):
    """Unwinds a command on one of the `ending_signals`, as Ctrl-C does. It cannot be taken for a user's `sys.exit`."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


def unwind_on_signals() -> None:
    """From now on, each of the `ending_signals` raises `Signalled`, except within `Stop.on_signals`."""
    stop = Stop()

    def handle(number: int, _: FrameType | None) -> None:
        # A closed terminal sends two at once, and the second must not break into the clean-up after the first.
        if not stop or stop.overdue(graces.REPEATED_SIGNAL):
            stop.request()
            raise Signalled(number)

    for number in ending_signals():
        signal.signal(number, handle)


class Stopped(BaseException):
    """Unwinds a node that was asked to stop. Users' `except Exception` does not catch it."""


class Stop:
    """A request to stop, which is true once it has been made.

    A signal handler can make it. A `threading.Event` would take a lock that the interrupted thread may hold.
    """

    def __init__(self) -> None:
        self.requested_at: float | None = None
        self.signal_number: int | None = None
        self.is_protected = False
        """Whether the main thread is in the middle of work that a repeated signal must not break into."""
        self._is_unwinding = False

    def __bool__(self) -> bool:
        return self.requested_at is not None

    def request(self) -> None:
        """Makes the request. The time of the first one counts."""
        self.requested_at = self.requested_at or time.monotonic()

    def overdue(self, seconds: float) -> bool:
        """Whether the request was made more than this long ago."""
        return self.requested_at is not None and time.monotonic() - self.requested_at > seconds

    def check(self) -> None:
        """Raises `Stopped` if there is a request."""
        if self.requested_at is not None:
            self._is_unwinding = True
            raise Stopped

    def sleep(self, seconds: float) -> None:
        """Sleeps, or raises `Stopped` instead if there is a request."""
        self.check()
        time.sleep(seconds)

    @contextlib.contextmanager
    def protected(self) -> Iterator[None]:
        """A block that a repeated signal does not break into."""
        was_protected = self.is_protected
        self.is_protected = True
        try:
            yield
        finally:
            self.is_protected = was_protected

    @contextlib.contextmanager
    def on_signals(self) -> Iterator[None]:
        """A block in which SIGINT, SIGTERM or SIGHUP makes the request. A later one breaks into a blocked call."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, *ending_signals())}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, _: FrameType | None) -> None:
        is_repeat = self.overdue(graces.UNWINDING if self._is_unwinding else graces.REPEATED_SIGNAL)
        self.signal_number = self.signal_number or number
        self.request()
        if is_repeat and not self.is_protected:
            self.check()
