"""Datasets that read only when they are asked, so that a run does the same things in the same order every time."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from acmekit.errors import RunError
from acmekit.system.threads import start_thread

Element = TypeVar("Element")

# In the thread of an `InTurns`, this holds `hand_back`, the function that pauses that thread.
_thread_state = threading.local()


class OnDemand(Iterator[Element]):
    """An iterator with the methods of a `Prefetcher` but no thread: it reads an element only when asked for one.

    Args:
        attempt: Returns the next element, or None while there is none. It must not block.
        explain: Says what the iterator is waiting for, for an error message.
        owner: The thread that adds the items, if that is not the one which makes this iterator.
    """

    def __init__(
        self, attempt: Callable[[], Element | None], explain: Callable[[], str], owner: threading.Thread | None = None
    ) -> None:
        self._attempt = attempt
        self._explain = explain
        self._element: Element | None = None
        self._error: Exception | None = None
        self._retrieved = 0
        self._owner = owner or threading.current_thread()

    def ready(self, timeout: float = 0.0) -> bool:
        """Whether `next` would return or raise at once. This makes one attempt to read, and ignores `timeout`."""
        if self._element is None and not self._error:
            try:
                self._element = self._attempt()
            except Exception as error:
                self._error = error
        return self._element is not None or bool(self._error)

    def peek(self) -> Element:
        """The next element, left in place.

        While there is none, other threads wait. The thread that made this iterator gets a `RunError` instead, since it
        is the one that would have to add items.
        """
        while not self.ready():
            if hand_back := getattr(_thread_state, "hand_back", None):
                hand_back()
            elif threading.current_thread() is not self._owner:
                time.sleep(0.001)
            else:
                raise RunError(
                    f"this process would wait for ever for {self._explain()}.\n"
                    "Ask the dataset's ready() first, and take one element for each learner step."
                )
        if self._error:
            raise self._error
        assert self._element is not None
        return self._element

    def __next__(self) -> Element:
        element = self.peek()
        self._element = None
        self._retrieved += 1
        return element

    def retrieved_elements(self) -> int:
        """How many elements `next` has returned."""
        return self._retrieved

    def close(self) -> None:
        """Ends the iterator, so that later reads raise."""
        self._error = self._error or RunError("the dataset is closed")

    @property
    def has_ended(self) -> bool:
        """Whether it is closed, or has failed."""
        return self._error is not None


class InTurns(OnDemand[Element]):
    """An `OnDemand` over any iterable that reads from `OnDemand` datasets, such as a generator that mixes two.

    The iterable runs in a thread so that it can pause in the middle of an element, when a dataset has nothing yet.
    That thread and the consumer take turns and never run together, so the order of events stays fixed.
    """

    def __init__(self, source: Iterable[Element]) -> None:
        super().__init__(self._take_a_turn, lambda: "the dataset")
        self._go = threading.Semaphore(0)
        self._done = threading.Semaphore(0)
        self._made: Element | None = None
        start_thread("dataset", self._read, source)

    def _take_a_turn(self) -> Element | None:
        """Lets the thread run until it has made an element or has to wait."""
        self._go.release()
        self._done.acquire()
        made = self._made
        self._made = None
        return made

    def _hand_back(self) -> None:
        self._done.release()
        self._await_turn()

    def _await_turn(self) -> None:
        self._go.acquire()
        if self._error:
            raise self._error

    def _read(self, source: Iterable[Element]) -> None:
        _thread_state.hand_back = self._hand_back
        try:
            self._await_turn()
            elements = iter(source)
            while True:
                self._made = next(elements)
                self._hand_back()
        except Exception as error:  # This includes the source's StopIteration, which the consumer raises in its turn.
            self._error = error
        finally:
            self._done.release()

    def close(self) -> None:
        """Ends the iterator, and wakes its thread so that it ends too."""
        super().close()
        self._go.release()
