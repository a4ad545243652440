"""A thread for calls that may never return, such as those that wait for a rate limiter."""

import concurrent.futures
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from acmekit.system.threads import start_thread

Result = TypeVar("Result")


class Worker:
    """Makes calls in order. Unlike an executor's, its thread cannot keep the process alive."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], object], Future[Any]] | None] = queue.SimpleQueue()
        self._latest: Future[Any] | None = None
        self._first_error: Exception | None = None
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def submit(self, call: Callable[[], Result]) -> Future[Result]:
        """Queues a call, and returns its future."""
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
