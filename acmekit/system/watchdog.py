"""Says what a thread is stuck on."""

import contextlib
import logging
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable

from acmekit.errors import AcmekitError, user_place
from acmekit.system import stopping
from acmekit.system.stopping import Stop
from acmekit.system.threads import PeriodicTask

_log = logging.getLogger(__name__)

_LONGEST_PAUSE_SECONDS = 0.5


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
        self._task = PeriodicTask("watchdog", min(_LONGEST_PAUSE_SECONDS, seconds), self._look)

    def _note_progress(self, token: object) -> None:
        self._token = token
        self._moved_at = time.monotonic()
        self._patience = self._seconds

    def _look(self) -> None:
        token = self._progress_token()
        quiet = time.monotonic() - self._moved_at
        if token != self._token:
            self._note_progress(token)
        elif quiet > self._patience:
            self._patience = 2 * quiet
            with contextlib.suppress(AcmekitError):
                _log.warning(f"no progress for {quiet:,.0f} s{place_of_thread(self._watched)}: {self._explain()}")
        stop = self._stop
        if stop.signal_number and stop.overdue(stopping.BLOCKED_CALL) and not stop.is_protected:
            signal.pthread_kill(self._watched, stop.signal_number)

    def close(self) -> None:
        """Stops watching."""
        self._task.close()
