"""Reads any dataset ahead in a thread, so that its consumer can ask before it waits."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from acmekit.errors import RunError
from acmekit.replay.forks import ForkGuard
from acmekit.system.threads import start_thread

_log = logging.getLogger(__name__)

STALL_SECONDS = 30.0

Element = TypeVar("Element")


class Prefetcher(Iterator[Element]):
    """An iterator that reads ahead in a thread, and can say whether its next element is ready.

    Args:
        source: What to read. An error that it raises reaches the consumer after the elements before it.
        explain: Says what the iterator is waiting for, for the warning about a long wait.
        depth: How many elements to hold ready.
        on_close: Called by `close`, to tell a source that may be waiting to end.
    """

    def __init__(
        self,
        source: Iterable[Element],
        explain: Callable[[], str] = lambda: "the dataset",
        depth: int = 1,
        on_close: Callable[[], None] = lambda: None,
    ) -> None:
        self._explain = explain
        self._depth = depth
        self._on_close = on_close
        self._fork_guard = ForkGuard("a dataset")
        self._changed = threading.Condition()
        self._elements: list[Element] = []
        self._error: BaseException | None = None
        self._retrieved = 0
        self._thread = start_thread("prefetch", self._read, source)

    def _read(self, source: Iterable[Element]) -> None:
        try:
            for element in source:
                with self._changed:
                    self._elements.append(element)
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: len(self._elements) < self._depth or self._error)
                    if self._error:
                        return
            self._end(StopIteration())
        except Exception as error:
            self._end(error)

    def _end(self, error: BaseException) -> None:
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()

    def ready(self, timeout: float = 0.0) -> bool:
        """Whether `next` would return or raise at once, after waiting up to `timeout` seconds for that."""
        with self._changed:
            return bool(self._changed.wait_for(lambda: self._elements or self._error, timeout))

    def peek(self) -> Element:
        """The next element, left in place. This waits for it, with a warning every `STALL_SECONDS`."""
        return self._first(remove=False)

    def __next__(self) -> Element:
        return self._first(remove=True)

    def _first(self, remove: bool) -> Element:
        self._fork_guard.check()
        while True:
            with self._changed:
                if self.ready(STALL_SECONDS):
                    if not self._elements and self._error:
                        raise self._error
                    if not remove:
                        return self._elements[0]
                    self._retrieved += 1
                    self._changed.notify_all()
                    return self._elements.pop(0)
            _log.warning(f"still waiting for {self._explain()}")

    def retrieved_elements(self) -> int:
        """How many elements `next` has returned."""
        return self._retrieved

    def close(self) -> None:
        """Stops reading ahead. The elements already held can still be taken, and after them reads raise."""
        self._end(RunError("the dataset is closed"))
        self._on_close()

    @property
    def has_ended(self) -> bool:
        """Whether its thread has ended, so that nothing is left to close."""
        return not self._thread.is_alive()

    def join(self, timeout: float = 2.0) -> None:
        """Waits for the thread, which ends once the prefetcher is closed and its source no longer blocks."""
        self._thread.join(timeout)
