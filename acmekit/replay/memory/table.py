"""One table: its columns, its selectors and its rate limiter."""

import collections
import dataclasses
import logging
import zlib
from collections.abc import Iterator

import numpy as np

from acmekit.errors import UsageError
from acmekit.replay.footprint import data_bytes
from acmekit.replay.memory.frame_stores import FrameStore
from acmekit.replay.memory.images import Images, NewRows, Rows
from acmekit.replay.memory.items import Items
from acmekit.replay.memory.selectors import make_selector
from acmekit.replay.samples import SampleInfo
from acmekit.replay.signatures import Column
from acmekit.replay.spec import TableInfo, TableSpec
from acmekit.system import allowance

_log = logging.getLogger(__name__)

# As in Reverb, the remover acts after the insert and may take the new item, so a table has some spare slots.
_SPARE_SLOTS = 1024
_BATCH_BYTES = 2**16
_BATCH_IMAGE_BYTES = 2**22
_EXPORT_BYTES = 2**25
# Items with this much data show how well a table's images repeat and compress.
_FORECAST_BYTES = 2**28


class MemoryTable:
    """A table whose items lie in one NumPy array for each field. It never blocks: refused items wait in a queue.

    From the moment that an item is let in, its images are in `images`, and its rows hold the numbers of their frames.
    """

    def __init__(self, spec: TableSpec, random: np.random.Generator, compress: bool = False) -> None:
        self.settings = spec.info()
        self.images = Images(compress)
        self._limiter = spec.limiter
        # Reverb's keys are random, so a priority sent to the wrong table is skipped. This makes that so here too.
        self._salt = zlib.crc32(spec.name.encode()) << 31
        self.inserts = self.samples = 0
        self.waiting: collections.deque[tuple[NewRows, np.ndarray]] = collections.deque()
        """Items, with their priorities, that the limiter has not let in."""
        # Items that the limiter has let in. They are stored together, when there are many or the table is read.
        self._admitted: list[Rows] = []
        self._num_admitted = self._most_admitted = 0
        self._spare = min(spec.max_size, _SPARE_SLOTS)
        self._columns: Rows = []
        self._stored_columns: list[Column] = []
        self._forecast_size: int | None = None
        """The size at which the table, once, works out whether its images will fit."""
        try:
            self._items = Items(spec.max_size + self._spare)
            self._times_sampled = np.zeros(self._items.capacity, np.int32)
            self._sampler = make_selector(spec.sampler, self._items, random, draws_once=spec.max_times_sampled == 1)
            self._remover = make_selector(spec.remover, self._items, random)
        except MemoryError:
            raise self._too_large() from None
        self._selectors = [self._sampler, self._remover]

    def allocate(self, columns: dict[str, Column]) -> None:
        """Reserves the arrays for these fields. The system commits the memory only as it is filled."""
        self.settings = dataclasses.replace(self.settings, signature=columns)
        self._stored_columns = self.images.declare(columns.values())
        if self.images.stores:
            self._forecast_size = 1 + _FORECAST_BYTES // self.settings.item_bytes
        if not any(None in shape for shape, _ in columns.values()):
            self._most_admitted = min(
                self._spare,
                _BATCH_BYTES // max(1, data_bytes(self._stored_columns)),
                _BATCH_IMAGE_BYTES // max(1, self.settings.item_bytes),
            )
        try:
            self._columns[:] = [_empty_column(self._items.capacity, column) for column in self._stored_columns]
        except MemoryError:
            raise self._too_large() from None

    def _too_large(self) -> UsageError:
        return UsageError(
            f"table {self.settings.name!r}, with {self.settings.max_size:,} items, is larger than this machine's "
            "memory.\nLower its max_size (--max-replay-size)."
        )

    @property
    def size(self) -> int:
        """The number of items that the table holds."""
        return min(self.settings.max_size, self._items.size + self._num_admitted)

    def info(self) -> TableInfo:
        """The table's settings and counts."""
        return dataclasses.replace(self.settings, size=self.size, inserts=self.inserts, samples=self.samples)

    def insert(self, rows: NewRows, priorities: np.ndarray) -> None:
        """Stores the items that the limiter lets in, and queues the rest."""
        count = 0 if self.waiting else self._admit(rows, priorities)
        if count < len(priorities):  # Copies, as the caller may fill its arrays again.
            self.waiting.append(([column[count:].copy() for column in rows], priorities[count:].copy()))

    def _admit(self, rows: NewRows, priorities: np.ndarray) -> int:
        """Stores as many as the limiter lets in, and returns how many."""
        count = self._limiter.inserts_allowed(len(priorities), self.size, self.inserts, self.samples)
        if self._forecast_size and self.size >= self._forecast_size:
            self._forecast_size = None
            self._warn_unless_images_fit()
        self.inserts += count
        if self._num_admitted + count <= self._most_admitted:
            if count:
                stored = self.images.add([column[:count] for column in rows])
                self._admitted.append([column.copy() for column in (priorities[:count], *stored)])
            self._num_admitted += count
            return count
        self.settle()
        for start in range(0, count, self._spare):
            part = slice(start, min(count, start + self._spare))
            self._store(self.images.add([column[part] for column in rows]), priorities[part])
        return count

    def bytes_held(self) -> int:
        """The size of its items, with each frame once and as it is stored."""
        ragged = [item for column in self._columns if column.dtype.hasobject for item in column if item is not None]
        rows = self.size * data_bytes(self._stored_columns) + sum(item.nbytes for item in ragged)
        return rows + self.images.bytes_in_use()

    def _warn_unless_images_fit(self) -> None:
        per_item = self.images.bytes_in_use() // self.size + data_bytes(self._stored_columns)
        needed, free = per_item * (self.settings.max_size - self.size), allowance.available_memory()
        if needed > free:
            _log.warning(
                f"table {self.settings.name!r} takes {per_item:,} bytes for each item so far, so it needs "
                f"{needed / 2**30:,.1f} GiB more to fill, but {free / 2**30:,.1f} GiB of memory is free. "
                "Lower its max_size (--max-replay-size)."
            )

    def settle(self) -> None:
        """Moves the items that the limiter has let in to the columns."""
        if self._admitted:
            priorities, *rows = map(np.concatenate, zip(*self._admitted, strict=True))
            self._admitted = []
            self._num_admitted = 0
            self._store(rows, priorities)

    def _admit_waiting(self) -> None:
        while self.waiting:
            rows, priorities = self.waiting.popleft()
            if (count := self._admit(rows, priorities)) < len(priorities):
                self.waiting.appendleft(([column[count:] for column in rows], priorities[count:]))
                return

    def _store(self, rows: Rows, priorities: np.ndarray, times_sampled: np.ndarray | int = 0) -> None:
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
        _, dtype = self._stored_columns[index]
        return np.fromiter(column.astype(dtype), object)

    def _remove(self, slots: np.ndarray) -> None:
        self.images.release(self._columns, slots)
        self._items.remove(slots)
        self._changed(slots)

    def _changed(self, slots: np.ndarray) -> None:
        for selector in self._selectors:
            selector.changed(slots)

    def samples_allowed(self) -> int:
        """How many items are sure to be drawn with no further insert."""
        return self._limiter.samples_allowed(self.size, self.inserts, self.samples, self.settings.max_times_sampled > 0)

    def sample(self, wanted: int, packed: bool = False) -> Iterator[tuple[SampleInfo, Rows]]:
        """Draws, in parts, as many of the wanted items as the limiter allows. `packed` asks for `Images.pack`."""
        while wanted > 0 and (count := min(wanted, self.samples_allowed())):
            self.settle()
            info, rows = self._draw(count, packed)
            self.samples += len(info.key)
            wanted -= len(info.key)
            self._admit_waiting()
            yield info, rows

    def _draw(self, count: int, packed: bool) -> tuple[SampleInfo, Rows]:
        """At least one item and at most `count`, each as if it had been drawn after the one before."""
        items, sampler = self._items, self._sampler
        limit = self.settings.max_times_sampled
        slots = self._candidates(count)
        table_sizes = np.full(len(slots), items.size)
        total_weight: float | np.ndarray = sampler.total()
        if limit:  # Dropping the draws of an item that has left is the same as drawing from those that remain.
            times = self._times_sampled[slots] + _occurrence(slots)
            slots = slots[times <= limit]
            is_last_draw = times[times <= limit] == limit
            removed_before = is_last_draw.cumsum() - is_last_draw
            table_sizes = items.size - removed_before
        keys = items.keys[slots] ^ self._salt
        priorities = items.priorities[slots]
        weights = sampler.weights(slots)
        rows = self.images.pack(self._rows(slots)) if packed else self.images.read(self._rows(slots))
        if limit:
            np.add.at(self._times_sampled, slots, 1)
            self._remove(slots[is_last_draw])
            if weights is not None:  # At each draw, the table still held the items that this and later draws removed.
                total_weight = sampler.total() + (weights * is_last_draw)[::-1].cumsum()[::-1]

        if sampler.is_ordered:
            probability = np.ones(len(slots))
        elif weights is None:
            probability = 1 / table_sizes
        else:
            probability = weights / total_weight
        return SampleInfo(keys.view(np.uint64), probability, table_sizes, priorities), rows

    def _candidates(self, count: int) -> np.ndarray:
        """The slots of `count` draws. An ordered sampler repeats its best item until that leaves."""
        if not self._sampler.is_ordered:
            return self._sampler.pick(count)
        limit = self.settings.max_times_sampled
        if not limit:
            return self._sampler.pick(1).repeat(count)
        best = self._sampler.pick(count)
        draws_left = limit - self._times_sampled[best].astype(int)
        return best[draws_left.cumsum().searchsorted(np.arange(count), side="right")]

    def _rows(self, slots: np.ndarray) -> Rows:
        return [np.stack(each[slots]) if each.dtype.hasobject else each.take(slots, 0) for each in self._columns]

    def update(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        """Gives items new priorities, and skips the keys of those that have left."""
        self.settle()
        keys = keys.view(np.int64) ^ self._salt
        is_held = self._items.holds(keys)
        slots = self._items.slots_of(keys[is_held])
        self._items.priorities[slots] = priorities[is_held]
        self._changed(slots)

    def delete(self, keys: np.ndarray) -> None:
        """Removes items, and skips the keys of those that have left."""
        self.settle()
        keys = np.unique(keys).view(np.int64) ^ self._salt
        self._remove(self._items.slots_of(keys[self._items.holds(keys)]))
        self._admit_waiting()

    def reset(self) -> None:
        """Removes every item, and restarts the limiter."""
        self.settle()
        self._remove(self._items.slots[: self._items.size].copy())
        self.inserts = self.samples = 0
        self._admit_waiting()

    def export(self) -> Iterator[Rows]:
        """Every item, oldest first, in parts: the priorities, the times sampled, and the columns as stored."""
        items = self._items
        slots = items.slots_of(np.sort(items.keys[items.slots[: items.size]]))
        varies = any(column.dtype.hasobject for column in self._columns)
        step = 1 if varies else max(1, min(self._spare, _EXPORT_BYTES // max(1, data_bytes(self._stored_columns))))
        for start in range(0, len(slots), step):
            part = slots[start : start + step]
            yield [items.priorities[part], self._times_sampled[part], *self._rows(part)]
        # Not by settling them: when a snapshot is taken must not decide which slots items get, and so what is drawn.
        for priorities, *rows in self._admitted:
            yield [priorities, np.zeros(len(priorities), np.int32), *rows]

    def restore(self, part: Rows, has_whole_images: bool) -> None:
        """Stores one of the parts that `export` gave. Unless it has whole images, its frames must be here already."""
        priorities, times_sampled, *rows = part
        self._store(self.images.add(rows) if has_whole_images else rows, priorities, times_sampled)

    def own_frame_stores(self) -> list[FrameStore]:
        """The frames that belong with what `export` gives."""
        return list(self.images.stores.values())


class SideTable(MemoryTable):
    """Another sampler over the items of `main`, with no storage of its own."""

    def __init__(self, spec: TableSpec, random: np.random.Generator, main: MemoryTable) -> None:
        super().__init__(dataclasses.replace(spec, max_size=1), random)
        self.settings = spec.info()
        self._main = main
        self._items = main._items
        self._columns = main._columns
        self.images = main.images
        self._salt = main._salt
        self._selectors = main._selectors
        self._sampler = make_selector(spec.sampler, self._items, random)
        self._selectors.append(self._sampler)

    def allocate(self, columns: dict[str, Column]) -> None:
        """Takes note of the fields, whose arrays are the main table's."""
        self.settings = dataclasses.replace(self.settings, signature=columns)

    def bytes_held(self) -> int:
        """Nothing: the items are the main table's."""
        return 0

    def info(self) -> TableInfo:
        """Its own settings and samples, with the main table's size and inserts."""
        return dataclasses.replace(super().info(), inserts=self._main.inserts)

    @property
    def size(self) -> int:
        """The main table's size."""
        return self._main.size

    def settle(self) -> None:
        """Settles the main table."""
        self._main.settle()

    def insert(self, rows: NewRows, priorities: np.ndarray) -> None:
        """Refuses the items, which belong in the main table."""
        raise UsageError(f"table {self.settings.name!r} follows another.\nInsert into {self._main.settings.name!r}.")

    def export(self) -> Iterator[Rows]:
        """Nothing, as the main table exports the items."""
        return iter(())

    def own_frame_stores(self) -> list[FrameStore]:
        """None, as they are the main table's."""
        return []


def _empty_column(rows: int, column: Column) -> np.ndarray:
    shape, dtype = column
    fixed_sizes = [size for size in shape if size is not None]
    if len(fixed_sizes) < len(shape):  # Each item then has an array of its own.
        return np.empty(rows, object)
    return np.empty((rows, *fixed_sizes), dtype)


def _occurrence(slots: np.ndarray) -> np.ndarray:
    """1 for the first appearance of each slot, 2 for its second, and so on."""
    order, counts = slots.argsort(kind="stable"), np.empty(len(slots), int)
    counts[order] = np.arange(1, len(slots) + 1) - slots[order].searchsorted(slots[order])
    return counts
