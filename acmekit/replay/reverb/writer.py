"""Writes whole items to one Reverb table."""

import contextlib
import re
import threading
import time
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import reverb
from reverb import pybind

from acmekit.system.threads import PeriodicTask

_LONGEST_DELAY_SECONDS = 0.1
# Each column costs memory for as long as its stream lasts.
_MOST_EXTRA_COLUMNS = 16
_HANDOVER_SECONDS = 0.05
_STANDSTILL_SECONDS = 0.1

Cell: TypeAlias = pybind.WeakCellRef
"""A reference to one row of one of a writer's columns."""


class Writer:
    """One table's own stream of inserts, so that a table whose limiter blocks holds up no other."""

    def __init__(self, client: reverb.Client, table: str, chunk_lengths: list[int]) -> None:
        self.table = table
        self._chunk_lengths = chunk_lengths
        self._client = client
        self._changing_stream = threading.RLock()
        self._open_stream()
        self._unsent = False
        self._sender = PeriodicTask("writer", _LONGEST_DELAY_SECONDS, self._send_stragglers)

    def _open_stream(self) -> None:
        self._owner = self._client.trajectory_writer(num_keep_alive_refs=1)
        # The C++ writer beneath: the Python one walks the item's structure several times for every row.
        self._native = self._owner._writer
        # A writer's column keeps the shape of its first row, so a field has one for each shape that it takes.
        self._places: dict[tuple[int, tuple[int, ...]], int] = {}
        self._num_columns = 0
        self._most_extra_columns = _MOST_EXTRA_COLUMNS
        self._is_at_rest = True

    def _renew_stream(self) -> None:
        """Starts afresh without the columns of earlier shapes, unless items still wait, which would lose their turn."""
        with self._changing_stream:
            if self.wait(0, _HANDOVER_SECONDS):
                self._owner.close()
                self._open_stream()
            else:  # Or every write would wait as long.
                self._most_extra_columns += _MOST_EXTRA_COLUMNS

    def write(self, leaves: list[np.ndarray], priorities: list[float]) -> None:
        """Queues one item for each priority. `leaves` has an `[item, ...]` array for each field."""
        if len(self._places) > len(leaves) + self._most_extra_columns:
            self._renew_stream()
        places = [self._place(field, leaf.shape[1:]) for field, leaf in enumerate(leaves)]
        squeeze = [True] * len(leaves)
        row: list[np.ndarray | None] = [None] * (max(places) + 1)
        for index, priority in enumerate(priorities):
            for place, leaf in zip(places, leaves, strict=True):
                row[place] = leaf[index, ...]
            cells = self._native.Append(row)
            self.create_item(priority, [[cells[place]] for place in places], squeeze)

    def _place(self, field: int, shape: tuple[int, ...]) -> int:
        if (field, shape) not in self._places:
            self._places[field, shape] = self.add_column(self._chunk_lengths[field])
        return self._places[field, shape]

    def add_column(self, chunk_rows: int, kept_rows: int = 0) -> int:
        """The number of a new column, which must get its first row before the next item is created.

        Items may refer to its newest `kept_rows` rows, or a chunk's if that is more.
        """
        self._come_to_rest()
        options = pybind.ConstantChunkerOptions(chunk_rows, max(chunk_rows, kept_rows))
        self._native.ConfigureChunker(self._num_columns, options)
        self._num_columns += 1
        return self._num_columns - 1

    def _come_to_rest(self) -> None:
        """Waits until the stream has sent every item or, where its buffers are full, until none moves.

        For each item that it sends, Reverb's thread walks over the columns. A column's first row adds it to them
        without a lock, and the process segfaults if the two meet. An item need not have been let in by the limiter.
        """
        if self._is_at_rest:
            return
        unsent = self._count_unsent()
        moved_at = time.monotonic()
        while unsent and time.monotonic() - moved_at < _STANDSTILL_SECONDS:
            before, unsent = unsent, self._count_unsent()
            if unsent != before:
                moved_at = time.monotonic()
        self._is_at_rest = True

    def _count_unsent(self) -> int:
        """The items that the stream has still to send after a millisecond. Reverb says so only when a flush fails."""
        try:
            with self._changing_stream:
                self._owner.flush(0, timeout_ms=1)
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
        self._is_at_rest = False

    def wait(self, unconfirmed: int, seconds: float) -> bool:
        """Whether, within `seconds`, the server confirmed all but the newest `unconfirmed` items."""
        try:
            with self._changing_stream:
                self._owner.flush(unconfirmed, timeout_ms=round(1000 * seconds))
        except reverb.DeadlineExceededError:
            return False
        return True

    def push(self) -> None:
        """Sends the items that wait for their chunk to fill."""
        if self._unsent:
            self._unsent = False
            self.wait(0, 0.001)

    def _send_stragglers(self) -> None:
        with contextlib.suppress(RuntimeError):  # The error is permanent, so the next write raises it too.
            self.push()

    def close(self) -> None:
        """Ends the stream. Items that the limiter has not let in are dropped."""
        self._sender.close(timeout=None)
        self._owner.close()
