"""Sends one table's items to the server, and keeps count of those that its limiter has not let in."""

import collections
import threading
from collections.abc import Sequence

import numpy as np

from acmekit.replay.served import wire
from acmekit.replay.served.link import Link


class Writer:
    """Writes to `table`, whose fields have these `dtypes`, over a link of its own."""

    def __init__(self, link: Link, table: str, dtypes: Sequence[np.dtype]) -> None:
        self.table = table
        self._link = link
        self._dtypes = dtypes
        self._requests: collections.deque[tuple[int, int]] = collections.deque()
        """The id and the number of items of each insert that has no answer yet, oldest first."""
        self._unconfirmed = 0
        self._lock = threading.Lock()

    def write(self, leaves: Sequence[np.ndarray], priorities: np.ndarray) -> None:
        """Sends a batch as one message, or as several if it is larger than one may be."""
        leaves = [leaf.astype(dtype, copy=False) for leaf, dtype in zip(leaves, self._dtypes, strict=True)]
        item_bytes = wire.sample_bytes(sum(leaf.nbytes for leaf in leaves) // len(priorities))
        wire.require_within_limit(item_bytes, f"one item of table {self.table!r}")
        step = wire.MAX_MESSAGE_BYTES // item_bytes
        with self._lock:
            for start in range(0, len(priorities), step):
                arrays = [array[start : start + step] for array in (priorities, *leaves)]
                self._requests.append((self._link.post("insert", arrays, table=self.table), len(arrays[0])))
                self._unconfirmed += len(arrays[0])

    def wait(self, unconfirmed: int, seconds: float) -> bool:
        """Whether at most this many items are still to be let in, after waiting up to `seconds` for each answer."""
        with self._lock:
            while self._unconfirmed > unconfirmed:
                request, count = self._requests.popleft()
                self._unconfirmed -= count  # Now, as a refusal is raised.
                if not self._link.wait([request], seconds):
                    self._requests.appendleft((request, count))
                    self._unconfirmed += count
                    return False
        return True

    def close(self) -> None:
        """Closes its link."""
        self._link.close()
