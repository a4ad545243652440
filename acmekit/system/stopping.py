"""Stopping a run: the request, the signals that make it, each stage's grace period, and a watchdog for stalls."""

import contextlib
import logging
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType

from acmekit.errors import AcmekitError, user_place
from acmekit.system.threads import PeriodicTask

_log = logging.getLogger(__name__)

# The stages of a stop, in order. Each grace period leaves room for the one before it.
REPEATED_SIGNAL_SECONDS = 0.5
"""Signals that follow each other within this time count as one: `make` and `timeout` pass on their group's signal."""
BLOCKED_CALL_SECONDS = 5.0
"""After this, the watchdog breaks into a call that ignores a request to stop."""
UNWINDING_SECONDS = BLOCKED_CALL_SECONDS + 5.0
"""After this, a further signal breaks into a node that is already saving and leaving."""
NODE_EXIT_SECONDS = UNWINDING_SECONDS + 1.0
"""After this, the supervisor gives up on a node. The time that a replay snapshot takes does not count."""
KILL_SECONDS = 2.0
"""Once the learner has gone, the other nodes get this long before they are killed."""
SELF_DESTRUCT_SECONDS = NODE_EXIT_SECONDS + KILL_SECONDS
"""After this, a node that was asked to stop ends itself, in case nobody is left to kill it."""
LEARNER_LOCK_SECONDS = SELF_DESTRUCT_SECONDS + 7.0
"""A resumed run waits this long for the learner of a killed launcher to leave."""

_WATCHDOG_POLL_SECONDS = 0.5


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
        is_repeat = self.overdue(UNWINDING_SECONDS if self._is_unwinding else REPEATED_SIGNAL_SECONDS)
        self.signal_number = self.signal_number or number
        self.request()
        if is_repeat and not self.is_protected:
            self.check()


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
        if not stop or stop.overdue(REPEATED_SIGNAL_SECONDS):
            stop.request()
            raise Signalled(number)

    for number in ending_signals():
        signal.signal(number, handle)


def place_of_thread(thread_id: int) -> str:
    """Where in the user's own code a thread now is, as in " (env.py, line 3)", or "" if it is in none."""
    return user_place(traceback.extract_stack(sys._current_frames().get(thread_id)))


class Watchdog:
    """Watches the thread that makes it: warns when it makes no progress, and breaks in when it ignores a signal.

    Args:
        progress_token: Returns a value that changes whenever there is progress.
        explain: Says what the thread is waiting for.
        seconds: The time without progress before the first warning. Each later one takes twice as long.
        stop: The process's request to stop.
    """

    def __init__(
        self, progress_token: Callable[[], object], explain: Callable[[], str], seconds: float, stop: Stop
    ) -> None:
        self._progress_token = progress_token
        self._explain = explain
        self._seconds = seconds
        self._stop = stop
        self._watched = threading.get_ident()
        self._note_progress(progress_token())
        self._task = PeriodicTask("watchdog", min(_WATCHDOG_POLL_SECONDS, seconds), self._poll)

    def _note_progress(self, token: object) -> None:
        self._token = token
        self._moved_at = time.monotonic()
        self._patience = self._seconds

    def _poll(self) -> None:
        token = self._progress_token()
        quiet = time.monotonic() - self._moved_at
        if token != self._token:
            self._note_progress(token)
        elif quiet > self._patience:
            self._patience = 2 * quiet
            with contextlib.suppress(AcmekitError):
                _log.warning(f"no progress for {quiet:,.0f} s{place_of_thread(self._watched)}: {self._explain()}")
        stop = self._stop
        if stop.signal_number and stop.overdue(BLOCKED_CALL_SECONDS) and not stop.is_protected:
            signal.pthread_kill(self._watched, stop.signal_number)

    def close(self) -> None:
        self._task.close()
