"""Work that recurs, either in the caller's own loop or in a thread."""

import threading
import time
from collections.abc import Callable

from acmekit.system.threads import start_thread


class Interval:
    """A timer for a loop that does something every so many seconds. With `starts_due`, the first time is at once."""

    def __init__(self, seconds: float, starts_due: bool = False) -> None:
        self._seconds = seconds
        self._due_at = 0.0 if starts_due else time.monotonic() + seconds

    def is_due(self) -> bool:
        """Whether the interval has passed. If it has, the next one starts now."""
        now = time.monotonic()
        if now < self._due_at:
            return False
        self._due_at = now + self._seconds
        return True


class PeriodicTask:
    """A thread that calls `task` after each pause of `seconds`, until it is closed. It cannot keep a process alive."""

    def __init__(self, name: str, seconds: float, task: Callable[[], None]) -> None:
        self._closed = threading.Event()
        self._thread = start_thread(name, self._repeat, seconds, task)

    def _repeat(self, seconds: float, task: Callable[[], None]) -> None:
        while not self._closed.wait(seconds):
            task()

    def close(self, timeout: float | None = 1.0) -> None:
        """Ends the task, and waits up to `timeout` seconds for a call that is under way."""
        self._closed.set()
        self._thread.join(timeout)
