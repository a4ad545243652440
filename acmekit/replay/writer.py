"""Writes whole items to one Reverb table."""

import contextlib
import threading

import numpy as np
import reverb
from reverb import pybind

from acmekit.replay import packed
from acmekit.replay.signatures import Column
from acmekit.replay.tables import chunk_rows

_LONGEST_DELAY = 0.1


class Writer:
    """A stream of its own, so that a table whose limiter blocks holds up no other."""

    def __init__(
        self, client: reverb.Client, table: str, columns: list[Column], is_queue: bool, is_packed: bool
    ) -> None:
        self.table = table
        self.layout: list[Column] = []
        """The shapes and dtypes of the items that were last checked against the signature."""
        self._columns, self._is_packed = columns, is_packed
        self._owner = client.trajectory_writer(num_keep_alive_refs=1)
        # The C++ writer beneath: the Python one walks the item's structure several times for every row.
        self._native = self._owner._writer
        lengths = [1 if is_queue else chunk_rows(column) for column in columns]
        for index, rows in enumerate([min(lengths)] if is_packed else lengths):
            self._native.ConfigureChunker(index, pybind.ConstantChunkerOptions(rows, rows))
        self._unsent = False
        self._closed = threading.Event()
        self._sender = threading.Thread(target=self._send_stragglers, name="acmekit-writer", daemon=True)
        self._sender.start()

    def write(self, leaves: list[np.ndarray], priorities: list[float]) -> None:
        if self._is_packed:
            leaves = [packed.pack(leaves, self._columns)]
        else:
            leaves = [leaf.astype(dtype, copy=False) for leaf, (_, dtype) in zip(leaves, self._columns, strict=True)]
        squeeze = [True] * len(leaves)
        for index, priority in enumerate(priorities):
            cells = self._native.Append([leaf[index, ...] for leaf in leaves])
            self._native.CreateItem(self.table, priority, [[cell] for cell in cells], squeeze)
        self._unsent = True

    def wait(self, unconfirmed: int, seconds: float) -> bool:
        """Whether, within `seconds`, the server confirmed all but the newest `unconfirmed` items."""
        try:
            self._owner.flush(unconfirmed, timeout_ms=round(1000 * seconds))
        except reverb.DeadlineExceededError:
            return False
        return True

    def push(self) -> None:
        if self._unsent:
            self._unsent = False
            self.wait(0, 0.001)

    def _send_stragglers(self) -> None:
        while not self._closed.wait(_LONGEST_DELAY):
            with contextlib.suppress(RuntimeError):  # The error is permanent, so the next write raises it too.
                self.push()

    def close(self) -> None:
        self._closed.set()
        self._sender.join()
        self._owner.close()
