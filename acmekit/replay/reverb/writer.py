"""Writes whole items to one Reverb table."""

import contextlib

import numpy as np
import reverb
from reverb import pybind

from acmekit.system.periodic import PeriodicTask

_LONGEST_DELAY_SECONDS = 0.1


class Writer:
    """One table's own stream of inserts, so that a table whose limiter blocks holds up no other."""

    def __init__(self, client: reverb.Client, table: str, chunk_lengths: list[int]) -> None:
        self.table = table
        self._chunk_lengths = chunk_lengths
        self._owner = client.trajectory_writer(num_keep_alive_refs=1)
        # The C++ writer beneath: the Python one walks the item's structure several times for every row.
        self._native = self._owner._writer
        # A writer's column keeps the shape of its first row, so a field has one for each shape that it takes.
        self._places: dict[tuple[int, tuple[int, ...]], int] = {}
        self._unsent = False
        self._sender = PeriodicTask("writer", _LONGEST_DELAY_SECONDS, self._send_stragglers)

    def write(self, leaves: list[np.ndarray], priorities: list[float]) -> None:
        """Queues one item for each priority. `leaves` has an `[item, ...]` array for each field."""
        places = [self._place(field, leaf.shape[1:]) for field, leaf in enumerate(leaves)]
        squeeze = [True] * len(leaves)
        row: list[np.ndarray | None] = [None] * (max(places) + 1)
        for index, priority in enumerate(priorities):
            for place, leaf in zip(places, leaves, strict=True):
                row[place] = leaf[index, ...]
            cells = self._native.Append(row)
            self._native.CreateItem(self.table, priority, [[cells[place]] for place in places], squeeze)
        self._unsent = True

    def _place(self, field: int, shape: tuple[int, ...]) -> int:
        if (field, shape) not in self._places:
            place = len(self._places)
            rows = self._chunk_lengths[field]
            self._native.ConfigureChunker(place, pybind.ConstantChunkerOptions(rows, rows))
            self._places[field, shape] = place
        return self._places[field, shape]

    def wait(self, unconfirmed: int, seconds: float) -> bool:
        """Whether, within `seconds`, the server confirmed all but the newest `unconfirmed` items."""
        try:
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
