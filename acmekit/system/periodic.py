"""Work that recurs, either in the caller's own loop or in a thread, and the time that it takes."""

import math
import threading
import time
from collections.abc import Callable

from acmekit.system.threads import start_thread

_LONGEST_LOOK_SECONDS = 2.0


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


class Patience:
    """The limit of a wait that looks often. Time in which this process was busy or suspended hardly counts."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.renew()

    def renew(self) -> None:
        """Starts the wait again."""
        self._waited = 0.0
        self._looked_at = time.monotonic()

    def is_over(self) -> bool:
        """Whether the wait has reached its limit."""
        now = time.monotonic()
        self._waited += min(now - self._looked_at, _LONGEST_LOOK_SECONDS)
        self._looked_at = now
        return self._waited > self.seconds


class StepInterval:
    """A timer that counts steps, and is due at each multiple of `every` after `start`. With 0, it never is."""

    def __init__(self, every: int, start: int) -> None:
        self._every = every
        self._due_at = self._next_multiple(start)

    def _next_multiple(self, step: int) -> float:
        return (step // self._every + 1) * self._every if self._every else math.inf

    def is_due(self, step: int) -> bool:
        """Whether the next multiple has been reached. If it has, the one after this step is awaited."""
        if step < self._due_at:
            return False
        self._due_at = self._next_multiple(step)
        return True


class Stopwatch:
    """Adds up the time for which something was so."""

    def __init__(self) -> None:
        self._state: tuple[float, float | None] = (0.0, None)
        """The time up to the last change, and since when it has been so. One value, as another thread may read it."""

    def note(self, is_so: bool) -> None:
        """Takes note of how it is from now on."""
        if is_so != (self._state[1] is not None):
            self._state = (self.seconds(), time.monotonic() if is_so else None)

    def seconds(self) -> float:
        """The time so far."""
        total, since = self._state
        return total if since is None else total + time.monotonic() - since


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
