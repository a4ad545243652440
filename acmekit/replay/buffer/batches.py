"""The iterator that `ReplayBuffer.iterate` returns."""

import functools
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from acmekit.replay.forks import ForkGuard
from acmekit.replay.prefetch import Prefetcher
from acmekit.replay.protocols import Dataset, ReplayClient
from acmekit.replay.samples import ReplaySample

POLL_SECONDS = 0.005

Transform = Callable[[ReplaySample], Any]


def patience(client: ReplayClient, timeout: float) -> float:
    """How long to wait for a table to change. Only another thread could change one of the memory engine's."""
    return 0.0 if client.is_local and threading.active_count() == 1 else timeout


class Batches(Iterator[Any]):
    """Endless batches, of which each goes to one of the threads that ask. Its readers end when it is dropped.

    Args:
        take: Returns the next batch.
        datasets: What `take` reads, to be closed with the iterator.
        buffer: The buffer, which must stay open for as long as the iterator is used.
    """

    def __init__(self, take: Callable[[], Any], datasets: Sequence[Dataset[Any]], buffer: object) -> None:
        self._take = take
        self._buffer = buffer
        self._fork_guard = ForkGuard("a ReplayBuffer")
        self._close = weakref.finalize(self, _close_all, datasets, self._fork_guard)

    def __next__(self) -> Any:
        self._fork_guard.check()
        if not self._close.alive:
            raise StopIteration
        return self._take()

    def close(self) -> None:
        """Ends the iterator and its readers."""
        self._close()


def _close_all(datasets: Sequence[Dataset[Any]], fork_guard: ForkGuard) -> None:
    if not fork_guard.is_forked():
        for dataset in datasets:
            dataset.close()


def on_demand(dataset: Dataset[ReplaySample], transform: Transform, seconds: Callable[[], float]) -> Callable[[], Any]:
    """A function that draws a batch from the memory engine, after waiting up to `seconds()` for enough items."""
    lock = threading.Lock()

    def take() -> Any:
        deadline = time.monotonic() + seconds()
        with lock:
            while not dataset.ready() and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
            sample = next(dataset)
        return transform(sample)

    return take


def in_turn(readers: Sequence[Prefetcher[Any]]) -> Callable[[], Any]:
    """A function that takes a batch from each reader in turn."""
    return functools.partial(next, map(next, itertools.cycle(readers)))
