"""Reads batches from one of the server's tables."""

import collections
import contextlib
import functools
import itertools
import threading
from collections.abc import Iterator

from acmekit import trees
from acmekit.errors import AcmekitError
from acmekit.replay import footprint, signatures
from acmekit.replay.memory.images import Images
from acmekit.replay.samples import ReplaySample, SampleInfo, concatenate
from acmekit.replay.served import wire
from acmekit.replay.served.link import WAIT_SECONDS, Link
from acmekit.replay.served.wire import Message
from acmekit.trees import Nest

_CANCEL_SECONDS = 1.0


class SampleFormat:
    """How to ask for the items of a table with this signature, and how replies hold them.

    Attributes:
        most_items: As many as one reply can hold.
        is_packed: Whether each frame of the images comes only once, and compressed if the table keeps it so.
    """

    def __init__(self, signature: Nest, is_packed: bool) -> None:
        columns = signatures.columns(signature).values()
        self.most_items = max(1, wire.MAX_MESSAGE_BYTES // wire.sample_bytes(footprint.data_bytes(columns)))
        self.is_packed = is_packed
        self._images = Images(compress=False)
        self._images.declare(columns)
        self._unflatten = trees.unflattener(signature)

    def parts_in(self, reply: Message) -> list[ReplaySample]:
        """The items of a reply, in the parts in which they were drawn."""
        count, split = reply.fields["parts"], len(SampleInfo._fields)
        parts = []
        for number in range(count):
            size = len(reply.arrays) // count
            arrays = reply.arrays[number * size : (number + 1) * size]
            rows = self._images.unpack(arrays[split:]) if self.is_packed else arrays[split:]
            parts.append(ReplaySample(SampleInfo(*arrays[:split]), self._unflatten(rows)))
        return parts


def read_batches(
    link: Link, table: str, sample_format: SampleFormat, batch_size: int, reads_ahead: bool, closed: threading.Event
) -> Iterator[ReplaySample]:
    """Batches, until `closed` is set. With `reads_ahead`, the server draws the next while one is on its way."""
    most = sample_format.most_items
    counts = [min(most, batch_size - start) for start in range(0, batch_size, most)]
    ask = functools.partial(link.post, "sample", table=table, packed=sample_format.is_packed)
    requests = (ask(count=count) for count in itertools.cycle(counts))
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
                parts += sample_format.parts_in(replies[request])
            yield concatenate(parts)
    finally:
        with contextlib.suppress(AcmekitError):
            link.wait([link.post("cancel")], _CANCEL_SECONDS)
