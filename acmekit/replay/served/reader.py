"""Reads batches from one of the server's tables."""

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from acmekit import trees
from acmekit.errors import AcmekitError
from acmekit.replay import footprint, signatures
from acmekit.replay.samples import ReplaySample, SampleInfo, concatenate
from acmekit.replay.served import wire
from acmekit.replay.served.link import WAIT_SECONDS, Link
from acmekit.replay.served.wire import Message
from acmekit.trees import Nest

_CANCEL_SECONDS = 1.0


class SampleFormat:
    """How replies hold the items of a table with this signature.

    Attributes:
        most_items: As many as one reply can hold.
    """

    def __init__(self, signature: Nest) -> None:
        item_bytes = footprint.data_bytes(signatures.columns(signature).values())
        self.most_items = max(1, wire.MAX_MESSAGE_BYTES // wire.sample_bytes(item_bytes))
        self._unflatten: Callable[[Sequence[np.ndarray]], Nest] = trees.unflattener(signature)

    def sample_in(self, reply: Message) -> ReplaySample:
        """The items of a reply."""
        split = len(SampleInfo._fields)
        return ReplaySample(SampleInfo(*reply.arrays[:split]), self._unflatten(reply.arrays[split:]))


def read_batches(
    link: Link, table: str, sample_format: SampleFormat, batch_size: int, reads_ahead: bool, closed: threading.Event
) -> Iterator[ReplaySample]:
    """Batches, until `closed` is set. With `reads_ahead`, the server draws the next while one is on its way."""
    most = sample_format.most_items
    counts = [min(most, batch_size - start) for start in range(0, batch_size, most)]
    requests = (link.post("sample", table=table, count=count) for count in itertools.cycle(counts))
    under_way = collections.deque([next(requests)] if reads_ahead else [])
    try:
        while True:
            parts = []
            for _ in counts:
                under_way.append(next(requests))
                request = under_way.popleft()
                while not (replies := link.wait([request], WAIT_SECONDS)):
                    if closed.is_set():
                        return
                parts.append(sample_format.sample_in(replies[request]))
            yield concatenate(parts)
    finally:
        with contextlib.suppress(AcmekitError):
            link.wait([link.post("cancel")], _CANCEL_SECONDS)
