"""Reads from one Reverb table."""

import collections
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import reverb
import tensorflow as tf
import tree
from reverb import pybind

from acmekit.errors import UsageError
from acmekit.replay.reverb.packed import PackedFormat
from acmekit.replay.reverb.tables import tensor_specs
from acmekit.replay.spec.samples import ReplaySample, SampleInfo
from acmekit.system.threads import Worker
from acmekit.trees import Nest, unflattener

# A read that waits for the limiter cannot be cancelled, so it gives up this often to see whether it should go on.
_LIMITER_TIMEOUT_MS = 250
_DRAW_SECONDS = 1.0
_MAX_IN_FLIGHT = 512
# A packed item is read so quickly that waking Reverb's threads for each 512 would show.
_MAX_PACKED_IN_FLIGHT = 4096


class ItemFormat(NamedTuple):
    """How a table's columns turn into items. With no signature, an item is the list of its columns."""

    signature: Nest
    packed: PackedFormat | None = None

    @property
    def shares_frames(self) -> bool:
        """Whether some columns have a row for each of the item's distinct frames, so that items differ in shape."""
        return bool(self.packed and self.packed.frame_counts)


def read_batches(
    address: str, table: str, item_format: ItemFormat, batch_size: int, closed: threading.Event
) -> Iterator[ReplaySample]:
    """Yields batches until `closed` is set."""
    signature, packed = item_format
    specs = tree.flatten(tensor_specs(packed.stored_signature() if packed else signature))
    to_items = packed.unpack if packed else unflattener(signature)
    options = tf.data.Options()
    options.autotune.enabled = False  # It would add a read-ahead of its own choosing.
    items = reverb.TrajectoryDataset(
        address,
        table,
        dtypes=tuple(spec.dtype for spec in specs),
        shapes=tuple(spec.shape for spec in specs),
        max_in_flight_samples_per_worker=min(batch_size, _MAX_PACKED_IN_FLIGHT if packed else _MAX_IN_FLIGHT),
        num_workers_per_iterator=1,  # One worker keeps a queue's order.
        rate_limiter_timeout_ms=_LIMITER_TIMEOUT_MS,
    )
    short_batch = None  # A timeout ends the iterator with one, whose items the next iterator reads first.
    while not closed.is_set():
        source = items if short_batch is None else tf.data.Dataset.from_tensor_slices(short_batch).concatenate(items)
        batches = source.padded_batch(batch_size) if item_format.shares_frames else source.batch(batch_size)
        short_batch = None
        for sample in batches.with_options(options).as_numpy_iterator():
            if len(sample.info.key) < batch_size:
                short_batch = sample
            else:
                yield ReplaySample(_sample_info(sample.info), to_items(sample.data))


def _sample_info(columns: Sequence[np.ndarray]) -> SampleInfo:
    """The sample info with which Reverb's columns start."""
    key, probability, table_size, priority = columns[: len(SampleInfo._fields)]
    # Once every priority is 0 the draws are uniform, but a rounding error left in Reverb's sums has it report 0.
    if not probability.all():
        probability = np.where(probability == 0, 1 / table_size, probability)
    return SampleInfo(key, probability, table_size, priority)


class ExactRead:
    """A read of an exact number of items, with no read-ahead.

    If another client takes them first, the read goes on in the background, and a later `collect` has the rest.
    """

    def __init__(self) -> None:
        self._worker = Worker()
        self._rows: collections.deque[list[np.ndarray]] = collections.deque()
        self._format = ItemFormat(None)

    def is_idle(self) -> bool:
        """Whether the last read has ended and all its items were collected."""
        return self._worker.wait() and not self._rows

    def start(self, native_client: pybind.Client, table: str, item_format: ItemFormat, count: int) -> None:
        """Starts to read `count` items in the background."""

        def read() -> None:
            # The C++ sampler beneath `Client.sample`, which would make a round trip for each item.
            sampler = native_client.NewSampler(table, count, min(count, _MAX_IN_FLIGHT))
            for _ in range(count):
                self._rows.append(sampler.GetNextTrajectory())

        self._format = item_format
        self._worker.submit(read)

    def collect(self) -> list[ReplaySample]:
        """The items that have arrived, in parts. It waits for as long as more keep coming."""
        arrived = len(self._rows)
        while not self._worker.wait(_DRAW_SECONDS) and len(self._rows) > arrived:
            arrived = len(self._rows)
        if not self._rows:
            return []
        rows = [self._rows.popleft() for _ in range(len(self._rows))]
        if self._format.shares_frames:
            return [self._stacked([row]) for row in rows]
        return [self._stacked(rows)]

    def _stacked(self, rows: list[list[np.ndarray]]) -> ReplaySample:
        try:
            columns = [np.stack(column) for column in zip(*rows, strict=True)]
        except ValueError:
            raise UsageError("the table's items differ in shape, so they do not stack.\nRead one at a time.") from None
        # Each row starts with Reverb's sample info, whose length depends on its version, and ends with the data.
        data = columns[len(reverb.SampleInfo._fields) :]
        signature, packed = self._format
        if packed:
            data = packed.unpack(data)
        elif signature is not None:
            data = tree.unflatten_as(signature, data)
        return ReplaySample(_sample_info(columns), data)

    @property
    def has_ended(self) -> bool:
        """Whether its thread has ended."""
        return self._worker.has_ended

    def close(self) -> None:
        """Ends the thread, unless it still waits for items."""
        self._worker.close(0.1)
