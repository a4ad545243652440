"""Replay for an agent whose data must come from the current weights.

An actor stamps each item with the version of the weights that made it. The stamp travels as the item's priority, which
a queue has no other use for, so no signature changes. The learner's end lets only items with the right stamp through.
"""

import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from acmekit.errors import UsageError
from acmekit.replay.client import ClientView, ReplayClient
from acmekit.replay.datasets import Dataset, Element, LazyDataset, Prefetcher
from acmekit.replay.spec import TableInfo
from acmekit.replay.spec.samples import ReplaySample, concatenate, count_items
from acmekit.trees import Nest
from acmekit.types import row

_POLL_SECONDS = 0.002
_REVERBS_OWN_WRITERS = ("insert", "writer", "trajectory_writer", "structured_writer")


def _stamp(version: int) -> float:
    return version + 1.0  # Some selectors never draw an item of priority 0.


def require_queue(table: TableInfo) -> None:
    """Refuses an experience table that could lose an item, hold one back, or give one twice."""
    limiter = table.rate_limiter
    gives_all = limiter.samples_per_insert == 1 and limiter.min_size_to_sample == 1 and limiter.min_diff <= 0
    if not (table.max_times_sampled == 1 and gives_all and limiter.max_diff <= table.max_size):
        raise UsageError(
            f"an on-policy agent learns from each item once, but table {table.name!r} is no queue.\n"
            "Have make_replay_tables return replay.Table.queue(name, max_size, signature=...) first."
        )


class StampingClient(ClientView):
    """An actor's client, which marks the items of the experience table with `version`."""

    def __init__(self, client: ReplayClient) -> None:
        super().__init__(client)
        self.table: str | None = None
        """The experience table."""
        self.version = 0
        """The learner's updates behind the weights that are acting."""
        self.stamped = 0
        """The items that it has marked."""

    def add_batch(self, table: str, items: Nest, priorities: npt.ArrayLike | None = None) -> None:
        """Inserts one item for each row of `items`. Those of the experience table have no priorities of their own."""
        if table != self.table:
            self.client.add_batch(table, items, priorities)
            return
        before = self.client.written[table]
        self.client.add_batch(table, items, _stamp(self.version))
        self.stamped += self.client.written[table] - before

    def __getattr__(self, name: str) -> Any:
        if name in _REVERBS_OWN_WRITERS:
            raise UsageError(
                f"an on-policy agent's adder cannot use Reverb's {name}(), as stale items could not be told apart.\n"
                "Use an adder of acmekit.adders, such as UnrollAdder, or write with the client's add_batch."
            )
        return super().__getattr__(name)


class FreshClient(ClientView):
    """The learner's client, whose dataset on the experience table yields whole rollouts from the current weights.

    The training loop fills the next rollout, by calling `collect` whenever `is_wanted` is true.

    Args:
        client: The client beneath.
        table: The experience table.
        num_environments: Those of all the run's actors.

    Attributes:
        size: The items of a rollout, or 0 until the builder has opened the dataset.
        is_wanted: Whether the dataset has been asked for a rollout that is not yet complete.
        is_read_ahead: Whether it has been asked from a thread of the builder's own.
        rollouts: How many the dataset has been given.
        dropped: The items that came too late for their rollout.
    """

    def __init__(self, client: ReplayClient, table: str, num_environments: int) -> None:
        super().__init__(client)
        self.num_environments = num_environments
        self.table = table
        self.size = 0
        self.is_wanted = False
        self.is_read_ahead = False
        self.rollouts = 0
        self.dropped = 0
        self._collector = self._reader = threading.current_thread()
        self._fresh: list[ReplaySample] = []
        self._rollout: ReplaySample | None = None
        self._lock = threading.Lock()  # A builder's generator runs in another thread.

    def dataset(self, table: str, batch_size: int) -> Dataset[ReplaySample]:
        """Endless samples of `batch_size` items each. Those of the experience table come from the current weights."""
        if table != self.table:
            return self.client.dataset(table, batch_size)
        if self.size:
            raise UsageError(
                f"make_dataset_iterator reads table {table!r} twice.\nAn on-policy agent needs one reader."
            )
        self.size = batch_size
        return LazyDataset(self._take_rollout, lambda: f"a rollout of {self.client.explain(table)}", self._collector)

    def prefetch(self, source: Iterable[Element]) -> Dataset[Element]:
        return source if isinstance(source, LazyDataset) else Prefetcher(self._read(source))

    def _read(self, source: Iterable[Element]) -> Iterator[Element]:
        self._reader = threading.current_thread()
        yield from source

    def _take_rollout(self) -> ReplaySample | None:
        if threading.current_thread() is not self._reader:
            self.is_read_ahead = True
        with self._lock:
            rollout, self._rollout = self._rollout, None
            self.is_wanted = rollout is None
        return rollout

    @property
    def collected(self) -> int:
        """The items so far of the rollout that is wanted."""
        return count_items(self._fresh)

    def collect(self, version: int, timeout: float = 0.0) -> bool:
        """Reads what has arrived, waiting up to `timeout` seconds for more, and drops what is not of `version`.

        Returns:
            Whether the rollout is complete. If the dataset does not want it, it is dropped too.
        """
        # Not through a dataset, whose fixed batches could keep a rollout's last items behind stale ones.
        deadline = time.monotonic() + timeout
        while missing := self.size - self.collected:
            parts = self.client.draw(self.table, missing)
            for part in parts:
                is_fresh = part.info.priority == _stamp(version)
                self._fresh.append(part if is_fresh.all() else row(part, is_fresh))
                self.dropped += int(np.count_nonzero(~is_fresh))
            if not parts:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(_POLL_SECONDS)
        with self._lock:
            if self.is_wanted:
                self._rollout = concatenate(self._fresh)
                self.rollouts += 1
            else:
                self.dropped += self.size
            self.is_wanted = False
        self._fresh = []
        return True
