"""Datasets that read only when they are asked, so that a run does the same things in the same order every time."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from acmekit.errors import RunError

_thread_state = threading.local()


class OnDemand(Iterator[Any]):
    """The methods of a `Prefetcher`, with no thread. `attempt` returns the next element, or None while it has none."""

    def __init__(self, attempt: Callable[[], Any], explain: Callable[[], str]) -> None:
        self._attempt, self._explain = attempt, explain
        self._element: Any = None
        self._error: Exception | None = None
        self._retrieved, self._owner = 0, threading.current_thread()

    def ready(self, timeout: float = 0.0) -> bool:
        if self._element is None and not self._error:
            try:
                self._element = self._attempt()
            except Exception as error:
                self._error = error
        return self._element is not None or bool(self._error)

    def peek(self) -> Any:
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
        return self._element

    def __next__(self) -> Any:
        element, self._element = self.peek(), None
        self._retrieved += 1
        return element

    def retrieved_elements(self) -> int:
        return self._retrieved

    def close(self) -> None:
        self._error = self._error or RunError("the dataset is closed")


class InTurns(OnDemand):
    """Any iterable over such datasets. It has a thread, to be able to pause, but never runs beside its consumer."""

    def __init__(self, source: Iterable[Any]) -> None:
        super().__init__(self._take_a_turn, lambda: "the dataset")
        self._go, self._done = threading.Semaphore(0), threading.Semaphore(0)
        self._made: Any = None
        threading.Thread(target=self._read, args=(source,), name="acmekit-dataset", daemon=True).start()

    def _take_a_turn(self) -> Any:
        self._go.release()
        self._done.acquire()
        made, self._made = self._made, None
        return made

    def _hand_back(self) -> None:
        self._done.release()
        self._await_turn()

    def _await_turn(self) -> None:
        self._go.acquire()
        if self._error:
            raise self._error

    def _read(self, source: Iterable[Any]) -> None:
        _thread_state.hand_back = self._hand_back
        try:
            self._await_turn()
            for self._made in source:
                self._hand_back()
            raise StopIteration
        except Exception as error:
            self._error = error
        finally:
            self._done.release()

    def close(self) -> None:
        super().close()
        self._go.release()
