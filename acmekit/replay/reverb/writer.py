"""Writes whole items to one Reverb table.

A plain `Writer` appends a row to each column for each item. Its two subclasses share images between items: a
`_FramePool` remembers the frames that were lately sent, and later items refer to those instead of sending them again.
Reverb frees a chunk once no item refers to it, so the table needs no bookkeeping of its own.
"""

import collections
import contextlib
import dataclasses
import re
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import reverb
from reverb import pybind

from acmekit.replay.reverb.packed import MAX_FRAMES_IN_CHUNK, PackedFormat
from acmekit.replay.sizing import reverb_chunk_length, reverb_frame_layout
from acmekit.replay.spec.frames import frame_hash
from acmekit.replay.spec.signatures import Column, has_fixed_size
from acmekit.system.threads import PeriodicTask

_LONGEST_DELAY_SECONDS = 0.1
# Each column costs memory for as long as its stream lasts.
_MAX_EXTRA_COLUMNS = 16
_HANDOVER_SECONDS = 0.05
_STANDSTILL_SECONDS = 0.1

# Reverb decompresses a whole chunk for each item that is sampled from it.
_MAX_CHUNK_BYTES = 65_536
_MAX_RECORDS_IN_CHUNK = 32

# A lane remembers one item's frames and this many more, which covers the steps between a transition's observations.
_EXTRA_FRAMES = 16
# Reverb walks over all that the lanes remember for each item, so those of ended episodes are used again.
_MAX_LANES = 256
_IDLE_FRAMES = 1024

Cell: TypeAlias = pybind.WeakCellRef
"""A reference to one row of one of a writer's columns."""


def open_writer(
    client: reverb.Client, table: str, columns: Sequence[Column], packed: PackedFormat | None, is_queue: bool
) -> "Writer":
    """The writer that suits a table with these declared columns. That of a queue sends each item at once."""
    if packed and packed.frame_counts:
        return _PackedFramesWriter(client, table, packed, is_queue)
    chunk_lengths = [1 if is_queue else reverb_chunk_length(column) for column in columns]
    if packed:
        return Writer(client, table, [min(chunk_lengths)])
    if not is_queue and has_fixed_size(columns) and _alike_image_fields(columns):
        return _SharedFieldsWriter(client, table, columns)
    return Writer(client, table, chunk_lengths)


def _alike_image_fields(columns: Sequence[Column]) -> list[list[int]]:
    """The indices of the image fields that have the same shape and dtype as another, in groups."""
    groups: dict[Column, list[int]] = {}
    for field, column in enumerate(columns):
        if reverb_frame_layout(column):
            groups.setdefault(column, []).append(field)
    return [fields for fields in groups.values() if len(fields) > 1]


class Writer:
    """One table's own stream of inserts, so that a table whose limiter blocks holds up no other."""

    def __init__(self, client: reverb.Client, table: str, chunk_lengths: list[int]) -> None:
        self.table = table
        self._chunk_lengths = chunk_lengths
        self._client = client
        self._stream_lock = threading.RLock()
        self._open_stream()
        self._unsent = False
        self._sender = PeriodicTask("writer", _LONGEST_DELAY_SECONDS, self._push_in_background)

    def _open_stream(self) -> None:
        self._writer = self._client.trajectory_writer(num_keep_alive_refs=1)
        # The C++ writer beneath: the Python one walks the item's structure several times for every row.
        self._native = self._writer._writer
        # A writer's column keeps the shape of its first row, so a field has one for each shape that it takes.
        self._column_numbers: dict[tuple[int, tuple[int, ...]], int] = {}
        self._num_columns = 0
        self._max_extra_columns = _MAX_EXTRA_COLUMNS
        self._is_idle = True

    def _renew_stream(self) -> None:
        """Starts afresh without the columns of earlier shapes, unless items still wait, which would lose their turn."""
        with self._stream_lock:
            if self.wait(0, _HANDOVER_SECONDS):
                self._writer.close()
                self._open_stream()
            else:  # Or every write would wait as long.
                self._max_extra_columns += _MAX_EXTRA_COLUMNS

    def write(self, leaves: list[np.ndarray], priorities: list[float]) -> None:
        """Queues one item for each priority. `leaves` has an `[item, ...]` array for each field."""
        if len(self._column_numbers) > len(leaves) + self._max_extra_columns:
            self._renew_stream()
        columns = [self._column_for(field, leaf.shape[1:]) for field, leaf in enumerate(leaves)]
        squeeze = [True] * len(leaves)
        row: list[np.ndarray | None] = [None] * (max(columns) + 1)
        for index, priority in enumerate(priorities):
            for column, leaf in zip(columns, leaves, strict=True):
                row[column] = leaf[index, ...]
            cells = self._native.Append(row)
            self.create_item(priority, [[cells[column]] for column in columns], squeeze)

    def _column_for(self, field: int, shape: tuple[int, ...]) -> int:
        if (field, shape) not in self._column_numbers:
            self._column_numbers[field, shape] = self.add_column(self._chunk_lengths[field])
        return self._column_numbers[field, shape]

    def add_column(self, chunk_length: int, kept_rows: int = 0) -> int:
        """The number of a new column, which must get its first row before the next item is created.

        Items may refer to its newest `kept_rows` rows, or a chunk's if that is more.
        """
        self._wait_until_idle()
        options = pybind.ConstantChunkerOptions(chunk_length, max(chunk_length, kept_rows))
        self._native.ConfigureChunker(self._num_columns, options)
        self._num_columns += 1
        return self._num_columns - 1

    def _wait_until_idle(self) -> None:
        """Waits until the stream has sent every item or, where its buffers are full, until none moves.

        For each item that it sends, Reverb's thread walks over the columns. A column's first row adds it to them
        without a lock, and the process segfaults if the two meet. An item need not have been let in by the limiter.
        """
        if self._is_idle:
            return
        unsent = self._count_unsent()
        moved_at = time.monotonic()
        while unsent and time.monotonic() - moved_at < _STANDSTILL_SECONDS:
            before, unsent = unsent, self._count_unsent()
            if unsent != before:
                moved_at = time.monotonic()
        self._is_idle = True

    def _count_unsent(self) -> int:
        """The items that the stream has still to send after a millisecond. Reverb says so only when a flush fails."""
        try:
            with self._stream_lock:
                self._writer.flush(0, timeout_ms=1)
        except reverb.DeadlineExceededError as error:
            (count,) = re.findall(r"(\d+) items waiting to be written", str(error.__context__))
            return int(count)
        return 0

    def append(self, column: int, row: np.ndarray) -> Cell:
        """Appends a row to one column."""
        return self._native.Append([None] * column + [row])[column]

    def create_item(self, priority: float, cells: Sequence[Sequence[Cell]], is_one_row: Sequence[bool]) -> None:
        """Queues an item. Each of its fields is its cells' rows stacked or, with `is_one_row`, the one row itself."""
        self._native.CreateItem(self.table, priority, cells, is_one_row)
        self._unsent = True
        self._is_idle = False

    def wait(self, unconfirmed: int, seconds: float) -> bool:
        """Whether, within `seconds`, the server confirmed all but the newest `unconfirmed` items."""
        try:
            with self._stream_lock:
                self._writer.flush(unconfirmed, timeout_ms=round(1000 * seconds))
        except reverb.DeadlineExceededError:
            return False
        return True

    def push(self) -> None:
        """Sends the items that wait for their chunk to fill."""
        if self._unsent:
            self._unsent = False
            self.wait(0, 0.001)

    def _push_in_background(self) -> None:
        with contextlib.suppress(RuntimeError):  # The error is permanent, so the next write raises it too.
            self.push()

    def close(self) -> None:
        """Ends the stream. Items that the limiter has not let in are dropped."""
        self._sender.close(timeout=None)
        self._writer.close()


class _SharedFieldsWriter(Writer):
    """Writes items of the declared signature, in which an observation is the row that was another item's next one.

    Each field stays one whole row, as Reverb's `TimestepDataset` cannot read an item whose columns differ in length.
    """

    def __init__(self, client: reverb.Client, table: str, columns: Sequence[Column]) -> None:
        super().__init__(client, table, [])
        self._pools = [(_FramePool(self, len(fields)), fields) for fields in _alike_image_fields(columns)]
        shared = {field for _, fields in self._pools for field in fields}
        self._own_columns = {
            field: self.add_column(reverb_chunk_length(column))
            for field, column in enumerate(columns)
            if field not in shared
        }

    def write(self, leaves: list[np.ndarray], priorities: list[float]) -> None:
        leaves = [np.ascontiguousarray(leaf) for leaf in leaves]
        for index, priority in enumerate(priorities):
            cells = {}
            for field, column in self._own_columns.items():
                cells[field] = self.append(column, leaves[field][index, ...])
            for pool, fields in self._pools:
                cells.update(zip(fields, pool.cells([leaves[field][index] for field in fields]), strict=True))
            self.create_item(priority, [[cells[field]] for field in range(len(leaves))], [True] * len(leaves))


class _PackedFramesWriter(Writer):
    """Writes the items of a packed table whose frames lie outside the record."""

    def __init__(self, client: reverb.Client, table: str, packed: PackedFormat, is_queue: bool) -> None:
        super().__init__(client, table, [])
        self._packed = packed
        record_rows = _chunk_length(packed.record_bytes, 1 if is_queue else _MAX_RECORDS_IN_CHUNK)
        self._record_column = self.add_column(record_rows)
        self._pools = []
        for frame_bytes, count in packed.frame_counts.items():
            frame_rows = _chunk_length(frame_bytes, 1 if is_queue else MAX_FRAMES_IN_CHUNK)
            self._pools.append(_FramePool(self, count, frame_rows))

    def write(self, leaves: list[np.ndarray], priorities: list[float]) -> None:
        records = self._packed.records(leaves)
        indices = self._packed.frame_indices(records)
        frames = self._packed.frames(leaves)
        squeeze = [True] + [False] * len(self._pools)
        for index, priority in enumerate(priorities):
            columns = []
            for pool, fields, own_indices in zip(self._pools, frames, indices, strict=True):
                cells, own_indices[index] = pool.column([each for field in fields for each in field[index]])
                columns.append(cells)
            record = self.append(self._record_column, records[index])
            self.create_item(priority, [[record], *columns], squeeze)


def _chunk_length(row_bytes: int, max_length: int) -> int:
    return min(max_length, max(1, _MAX_CHUNK_BYTES // row_bytes))


class _Frame(NamedTuple):
    column: int
    position: int
    """How many frames its lane had before it."""
    cell: Cell
    key: int


@dataclasses.dataclass
class _Lane:
    """A column of the writer that follows one episode, so that an item's frames lie together in few chunks."""

    column: int
    frames: collections.deque[_Frame] = dataclasses.field(default_factory=collections.deque)
    """Those to which Reverb still lets an item refer, oldest first."""
    last_used: int = 0


class _FramePool:
    """Finds frames of one shape and dtype by their content, and appends the new ones to the writer.

    Args:
        writer: The stream.
        frames_per_item: The most frames that one call is given.
        chunk_length: The frames in each of Reverb's chunks.
    """

    def __init__(self, writer: Writer, frames_per_item: int, chunk_length: int = 1) -> None:
        self._writer = writer
        self._chunk_length = chunk_length
        self._remembered = frames_per_item + _EXTRA_FRAMES
        self._lanes: dict[int, _Lane] = {}
        self._frames: dict[int, _Frame] = {}
        self._num_sent = 0

    def cells(self, frames: Sequence[np.ndarray]) -> list[Cell]:
        """A reference to each of one item's frames, for a column of its own."""
        return [frame.cell for frame in self._store(frames)]

    def column(self, frames: Sequence[np.ndarray]) -> tuple[list[Cell], list[int]]:
        """References for one column that includes all of an item's frames, and the index in it of each frame.

        Reverb takes neighbouring references into one chunk for consecutive rows, and does not check that they are.
        So the column has the frames in the order in which they were appended, without repeats or short gaps.
        """
        stored = self._store(frames)
        chosen: list[_Frame] = []
        for column, position in sorted({(frame.column, frame.position) for frame in stored}):
            first = position
            if chosen and chosen[-1].column == column and position - chosen[-1].position < self._chunk_length:
                first = chosen[-1].position + 1  # The two may share a chunk, so the frames between must come too.
            lane = self._lanes[column].frames
            chosen += [lane[each - lane[0].position] for each in range(first, position + 1)]
        indices = {frame.key: index for index, frame in enumerate(chosen)}
        return [frame.cell for frame in chosen], [indices[frame.key] for frame in stored]

    def _store(self, frames: Sequence[np.ndarray]) -> list[_Frame]:
        keys = [frame_hash(frame) for frame in frames]
        wanted = dict(zip(keys, frames, strict=True))
        lane = None
        # Appending may push another wanted frame out of the lane, which is then appended too.
        while missing := [key for key in wanted if key not in self._frames]:
            lane = lane or self._lane_ending_in(wanted) or self._free_lane()
            for key in missing:
                self._append(lane, key, wanted[key])
        return [self._frames[key] for key in keys]

    def _lane_ending_in(self, wanted: dict[int, np.ndarray]) -> _Lane | None:
        for key in reversed(wanted):
            frame = self._frames.get(key)
            if frame and self._lanes[frame.column].frames[-1] is frame:
                return self._lanes[frame.column]
        return None

    def _free_lane(self) -> _Lane:
        oldest = min(self._lanes.values(), key=lambda lane: lane.last_used, default=None)
        if oldest and (self._num_sent - oldest.last_used > _IDLE_FRAMES or len(self._lanes) == _MAX_LANES):
            return oldest
        lane = _Lane(self._writer.add_column(self._chunk_length, self._remembered))
        self._lanes[lane.column] = lane
        return lane

    def _append(self, lane: _Lane, key: int, values: np.ndarray) -> None:
        position = lane.frames[-1].position + 1 if lane.frames else 0
        frame = _Frame(lane.column, position, self._writer.append(lane.column, values), key)
        self._frames[key] = frame
        lane.frames.append(frame)
        if len(lane.frames) > self._remembered:
            del self._frames[lane.frames.popleft().key]
        self._num_sent += 1
        lane.last_used = self._num_sent
