"""One table: its columns, its selectors and its rate limiter."""

import collections
import dataclasses
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from acmekit.errors import UsageError
from acmekit.replay.memory.items import Items
from acmekit.replay.memory.selectors import Selector, make_selector
from acmekit.replay.samples import SampleInfo
from acmekit.replay.signatures import Column
from acmekit.replay.tables import TableInfo

# As in Reverb, the remover acts after the insert and may take the new item, so a table has some spare slots.
_SPARE_SLOTS = 1024
_BATCH_BYTES, _EXPORT_BYTES = 2**16, 2**25

Rows = list[np.ndarray]
"""An array for each column, with a row for each item."""


class MemoryTable:
    def __init__(self, settings: TableInfo, random: np.random.Generator) -> None:
        self.settings = settings
        # Reverb's keys are random, so a priority sent to the wrong table is skipped. This makes that so here too.
        self._salt = zlib.crc32(settings.name.encode()) << 31
        self.inserts = self.samples = 0
        self.waiting: collections.deque[tuple[Rows, np.ndarray]] = collections.deque()
        """Items, with their priorities, that the limiter has not let in."""
        # Items that the limiter has let in. They are stored together, when there are many or the table is read.
        self._admitted: list[Rows] = []
        self._num_admitted = self._batch = 0
        self._spare = min(settings.max_size, _SPARE_SLOTS)
        self._columns: Rows = []
        try:
            self._items = Items(settings.max_size + self._spare)
            self._times_sampled = np.zeros(self._items.capacity, np.int32)
            self._sampler = make_selector(settings.sampler, self._items, random)
            self._remover = make_selector(settings.remover, self._items, random)
        except MemoryError:
            raise self._too_large() from None
        self._selectors = [self._sampler, self._remover]

    def allocate(self, columns: dict[str, Column]) -> None:
        """The system commits the memory only as it is filled."""
        self.settings, rows = dataclasses.replace(self.settings, signature=columns), self._items.capacity
        if not any(None in shape for shape, _ in columns.values()):
            self._batch = min(self._spare, _BATCH_BYTES // max(1, self.settings.item_bytes))
        try:
            self._columns[:] = [
                np.empty(rows, object) if None in shape else np.empty((rows, *shape), dtype)  # type: ignore[arg-type]
                for shape, dtype in columns.values()
            ]
        except MemoryError:
            raise self._too_large() from None

    def _too_large(self) -> UsageError:
        return UsageError(
            f"table {self.settings.name!r}, with {self.settings.max_size:,} items, is larger than this machine's "
            "memory.\nLower its max_size (--max-replay-size)."
        )

    @property
    def size(self) -> int:
        return min(self.settings.max_size, self._items.size + self._num_admitted)

    def info(self) -> TableInfo:
        return dataclasses.replace(self.settings, size=self.size, inserts=self.inserts, samples=self.samples)

    def insert(self, rows: Rows, priorities: np.ndarray) -> None:
        count = 0 if self.waiting else self._admit(rows, priorities)
        if count < len(priorities):  # Copies, as the caller may fill its arrays again.
            self.waiting.append(([column[count:].copy() for column in rows], priorities[count:].copy()))

    def _admit(self, rows: Rows, priorities: np.ndarray) -> int:
        """Stores as many as the limiter lets in, and returns how many."""
        table, count = self.settings, len(priorities)
        if (self.inserts + count) * table.samples_per_insert - self.samples > table.max_diff:
            diffs = (self.inserts + np.arange(1, count + 1)) * table.samples_per_insert - self.samples
            count = min(count, max(table.min_size - self.size, int((diffs <= table.max_diff).sum())))
        self.inserts += count
        if self._num_admitted + count <= self._batch:
            self._admitted += [[column[:count].copy() for column in (priorities, *rows)]] if count else []
            self._num_admitted += count
            return count
        self.settle()
        for start in range(0, count, self._spare):
            part = slice(start, min(count, start + self._spare))
            self._store([column[part] for column in rows], priorities[part])
        return count

    def settle(self) -> None:
        if self._admitted:
            priorities, *rows = map(np.concatenate, zip(*self._admitted, strict=True))
            self._admitted, self._num_admitted = [], 0
            self._store(rows, priorities)

    def _admit_waiting(self) -> None:
        while self.waiting:
            rows, priorities = self.waiting.popleft()
            if (count := self._admit(rows, priorities)) < len(priorities):
                self.waiting.appendleft(([column[count:] for column in rows], priorities[count:]))
                return

    def _store(self, rows: Rows, priorities: np.ndarray, times_sampled: Any = 0) -> None:
        slots = self._items.add(priorities)
        for index, (stored, column) in enumerate(zip(self._columns, rows, strict=True)):
            stored[slots] = self._boxed(index, column) if stored.dtype.hasobject else column
        if self.settings.max_times_sampled:
            self._times_sampled[slots] = times_sampled
        for selector in self._selectors:
            selector.added(slots)
        while (excess := self._items.size - self.settings.max_size) > 0:
            chosen = self._remover.pick(excess)
            self._remove(chosen if self._remover.is_ordered else np.unique(chosen))

    def _boxed(self, index: int, column: np.ndarray) -> np.ndarray:
        _, dtype = list((self.settings.signature or {}).values())[index]
        return np.fromiter(column.astype(dtype), object)

    def _remove(self, slots: np.ndarray) -> None:
        self._items.remove(slots)
        self._changed(slots)

    def _changed(self, slots: np.ndarray) -> None:
        for selector in self._selectors:
            selector.changed(slots)

    def sample(self, wanted: int) -> Iterator[tuple[SampleInfo, Rows]]:
        """Draws, in one or more parts, as many of the wanted items as the limiter allows."""
        table = self.settings
        while wanted and self.size >= table.min_size:
            self.settle()
            slack = self.inserts * table.samples_per_insert - self.samples - table.min_diff
            count = int(min(wanted, slack))
            if table.max_times_sampled:  # Each draw may remove an item.
                count = min(count, self._items.size - table.min_size + 1)
            if count <= 0:
                return
            info, rows = self._draw(count)
            self.samples += len(info.key)
            wanted -= len(info.key)
            self._admit_waiting()
            yield info, rows

    def _draw(self, count: int) -> tuple[SampleInfo, Rows]:
        """At least one item and at most `count`, each as if it had been drawn after the one before."""
        items, sampler, limit = self._items, self._sampler, self.settings.max_times_sampled
        slots = self._candidates(sampler, count, limit)
        sizes, total = np.full(len(slots), items.size), sampler.total()
        if limit:  # Dropping the draws of an item that has left is the same as drawing from those that remain.
            times = self._times_sampled[slots] + _occurrence(slots)
            slots, is_last = slots[times <= limit], times[times <= limit] == limit
            sizes = items.size - (is_last.cumsum() - is_last)
        keys, priorities, weights = items.keys[slots] ^ self._salt, items.priorities[slots], sampler.weights(slots)
        rows = self._rows(slots)
        if limit:
            np.add.at(self._times_sampled, slots, 1)
            self._remove(slots[is_last])
            total = 0.0 if weights is None else sampler.total() + (weights * is_last)[::-1].cumsum()[::-1]
        probability = np.ones(len(slots)) if sampler.is_ordered else 1 / sizes if weights is None else weights / total
        return SampleInfo(keys.view(np.uint64), probability, sizes, priorities), rows

    def _candidates(self, sampler: Selector, count: int, limit: int) -> np.ndarray:
        if not sampler.is_ordered:
            return sampler.pick(count)
        best = sampler.pick(count if limit else 1)
        ends = (limit - self._times_sampled[best].astype(int)).cumsum() if limit else np.array([count])
        return best[ends.searchsorted(np.arange(count), side="right")]

    def _rows(self, slots: np.ndarray) -> Rows:
        return [np.stack(each[slots]) if each.dtype.hasobject else each.take(slots, 0) for each in self._columns]

    def update(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        self.settle()
        keys = keys.view(np.int64) ^ self._salt
        is_held = self._items.holds(keys)
        slots = self._items.slots_of(keys[is_held])
        self._items.priorities[slots] = priorities[is_held]
        self._changed(slots)

    def delete(self, keys: np.ndarray) -> None:
        self.settle()
        keys = np.unique(keys).view(np.int64) ^ self._salt
        self._remove(self._items.slots_of(keys[self._items.holds(keys)]))
        self._admit_waiting()

    def reset(self) -> None:
        self.settle()
        self._remove(self._items.slots[: self._items.size].copy())
        self.inserts = self.samples = 0
        self._admit_waiting()

    def export(self) -> Iterator[Rows]:
        """Every item, oldest first, in parts: the priorities, the times sampled, and the columns."""
        items = self._items
        slots = items.slots_of(np.sort(items.keys[items.slots[: items.size]]))
        varies = any(column.dtype.hasobject for column in self._columns)
        step = 1 if varies else max(1, min(self._spare, _EXPORT_BYTES // max(1, self.settings.item_bytes)))
        for start in range(0, len(slots), step):
            part = slots[start : start + step]
            yield [items.priorities[part], self._times_sampled[part], *self._rows(part)]
        # Not by settling them: when a snapshot is taken must not decide which slots items get, and so what is drawn.
        for priorities, *rows in self._admitted:
            yield [priorities, np.zeros(len(priorities), np.int32), *rows]

    def restore(self, part: Rows) -> None:
        self._store(part[2:], part[0], part[1])


class SideTable(MemoryTable):
    """Another sampler over the items of `main`."""

    def __init__(self, settings: TableInfo, random: np.random.Generator, main: MemoryTable) -> None:
        super().__init__(dataclasses.replace(settings, max_size=1), random)
        self.settings, self._main = settings, main
        self._items, self._columns, self._salt, self._selectors = (
            main._items,
            main._columns,
            main._salt,
            main._selectors,
        )
        self._sampler = make_selector(settings.sampler, self._items, random)
        self._selectors.append(self._sampler)

    def allocate(self, columns: dict[str, Column]) -> None:
        self.settings = dataclasses.replace(self.settings, signature=columns)

    def info(self) -> TableInfo:
        return dataclasses.replace(super().info(), inserts=self._main.inserts)

    @property
    def size(self) -> int:
        return self._main.size

    def settle(self) -> None:
        self._main.settle()

    def insert(self, rows: Rows, priorities: np.ndarray) -> None:
        raise UsageError(f"table {self.settings.name!r} follows another.\nInsert into {self._main.settings.name!r}.")

    def export(self) -> Iterator[Rows]:
        return iter(())


def _occurrence(slots: np.ndarray) -> np.ndarray:
    """1 for the first appearance of each slot, 2 for its second, and so on."""
    order, counts = slots.argsort(kind="stable"), np.empty(len(slots), int)
    counts[order] = np.arange(1, len(slots) + 1) - slots[order].searchsorted(slots[order])
    return counts
