"""A thread for calls that Reverb may never let return."""

import queue
import threading
from collections.abc import Callable
from typing import Any


class Worker:
    """Makes calls in order. Unlike an executor's, its thread cannot keep the process alive.

    With `inline`, for an engine that never blocks, it makes each call at once and has no thread.
    """

    def __init__(self, inline: bool = False) -> None:
        self._inline = inline
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._pending = 0
        self._error: Exception | None = None
        self._thread: threading.Thread | None = None

    def submit(self, call: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        if self._inline:
            call(*arguments, **options)
            return
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="acmekit-worker", daemon=True)
            self._thread.start()
        with self._changed:
            self._pending += 1
        self._calls.put(lambda: call(*arguments, **options))

    def _work(self) -> None:
        for call in iter(self._calls.get, None):
            try:
                call()
            except Exception as error:
                self._error = self._error or error
            with self._changed:
                self._pending -= 1
                self._changed.notify_all()

    def wait(self, timeout: float = 0.0) -> bool:
        """Whether every call has returned, after waiting up to `timeout` seconds. Raises what a call raised."""
        with self._changed:
            idle = self._changed.wait_for(lambda: not self._pending, timeout)
        if self._error:
            raise self._error
        return idle

    def close(self, timeout: float = 1.0) -> None:
        self._calls.put(None)
        if self._thread:
            self._thread.join(timeout)
