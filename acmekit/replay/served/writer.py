"""Sends one table's items to the server, and keeps count of those that its limiter has not let in."""

import collections
import threading
from collections.abc import Collection, Sequence

import numpy as np

from acmekit.replay import footprint
from acmekit.replay.served import wire
from acmekit.replay.served.link import Link
from acmekit.replay.served.repeats import Repeats
from acmekit.replay.signatures import Column

# As on Reverb. An actor goes on with its next chunk while one travels, but does not run far ahead of a limiter.
_WINDOW = 32
_WIDEST_WINDOW = 256
_WINDOW_BYTES = 2**24


class Writer:
    """Writes to `table`, whose fields are `columns`, over a link of its own. `can_block` says if its limiter can.

    Attributes:
        window: How many items may be unconfirmed before their writer should wait.
    """

    def __init__(self, link: Link, table: str, columns: Collection[Column], can_block: bool) -> None:
        self.table = table
        affordable = _WINDOW_BYTES // wire.sample_bytes(footprint.data_bytes(columns))
        self.window = _WINDOW if can_block else max(_WINDOW, min(_WIDEST_WINDOW, affordable))
        self._link = link
        self._dtypes = [dtype for _, dtype in columns]
        self._repeats = Repeats(columns)
        self._requests: collections.deque[tuple[int, int]] = collections.deque()
        """The id and the number of items of each insert that has no answer yet, oldest first."""
        self._unconfirmed = 0
        self._lock = threading.Lock()

    def write(self, leaves: Sequence[np.ndarray], priorities: np.ndarray) -> None:
        """Sends a batch as one message, or as several if it is larger than one may be."""
        leaves = [leaf.astype(dtype, copy=False) for leaf, dtype in zip(leaves, self._dtypes, strict=True)]
        item_bytes = wire.sample_bytes(sum(leaf.nbytes for leaf in leaves) // len(priorities))
        wire.require_within_limit(item_bytes, f"one item of table {self.table!r}")
        step = max(1, wire.MAX_MESSAGE_BYTES // 2 // item_bytes)  # With room to spare for the frames' numbers.
        with self._lock:
            for start in range(0, len(priorities), step):
                part = slice(start, start + step)
                arrays = [priorities[part], *self._repeats.remove([leaf[part] for leaf in leaves])]
                self._requests.append((self._link.post("insert", arrays, table=self.table), len(arrays[0])))
                self._unconfirmed += len(arrays[0])

    def wait(self, unconfirmed: int, seconds: float) -> bool:
        """Whether at most this many items are still to be let in, after waiting up to `seconds` for each answer."""
        with self._lock:
            while self._unconfirmed > unconfirmed:
                request, count = self._requests[0]
                replies = self._link.replies([request], seconds)
                if not replies:
                    return False
                self._requests.popleft()
                self._unconfirmed -= count
                wire.raise_if_refused(replies[request])
        return True

    def close(self) -> None:
        """Closes its link."""
        self._link.close()
