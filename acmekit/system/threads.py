"""Daemon threads that belong to the run that starts them."""

import concurrent.futures
import contextvars
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")


def start_thread(name: str, target: Callable[..., object], *arguments: object) -> threading.Thread:
    """Starts a daemon thread with the caller's context variables, so that its notices go to the same run's log."""
    context = contextvars.copy_context()
    thread = threading.Thread(target=context.run, args=(target, *arguments), name=f"acmekit-{name}", daemon=True)
    thread.start()
    return thread


class PeriodicTask:
    """A thread that calls `task` after each pause of `seconds`, until it is closed."""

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


class Worker:
    """A one-thread executor for calls that may never return, such as those that wait for a rate limiter.

    A `ThreadPoolExecutor` would keep the process alive until they do.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], object], Future[Any]] | None] = queue.SimpleQueue()
        self._latest: Future[Any] | None = None
        self._first_error: Exception | None = None
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def submit(self, call: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        with self._lock:
            if self._thread is None:
                self._thread = start_thread("worker", self._work)
            self._latest = future
            self._calls.put((call, future))
        return future

    def _work(self) -> None:
        for call, future in iter(self._calls.get, None):
            try:
                future.set_result(call())
            except Exception as error:
                with self._lock:
                    self._first_error = self._first_error or error
                future.set_exception(error)

    def wait(self, timeout: float = 0.0) -> bool:
        """Whether every call has returned, after waiting up to `timeout` seconds.

        It raises the first error of the calls so far, once, so that a later call can succeed.
        """
        latest = self._latest
        is_idle = latest is None or latest.done() or bool(concurrent.futures.wait([latest], timeout).done)
        if self._first_error:
            with self._lock:
                error, self._first_error = self._first_error, None
            if error:
                raise error
        return is_idle

    @property
    def has_ended(self) -> bool:
        """Whether it has no thread, as once it is closed and its calls have returned."""
        return self._thread is None or not self._thread.is_alive()

    def close(self, timeout: float | None = 1.0) -> None:
        """Ends the thread after the queued calls, and waits up to `timeout` seconds for that."""
        self._calls.put(None)
        if self._thread:
            self._thread.join(timeout)
