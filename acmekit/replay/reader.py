"""Reads from one Reverb table."""

import collections
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import reverb
import tensorflow as tf
import tree

from acmekit.replay.samples import ReplaySample, SampleInfo, concatenate, rows_of
from acmekit.replay.worker import Worker
from acmekit.trees import Nest, unflattener

# A read that waits for the limiter cannot be cancelled, so it gives up this often to see whether it should go on.
_PATIENCE_MS = 250
_DRAW_SECONDS = 1.0


def read_batches(
    address: str, table: str, signature: Nest, batch_size: int, closed: threading.Event
) -> Iterator[ReplaySample]:
    """Yields batches until `closed` is set."""
    specs, unflatten = tree.flatten(signature), unflattener(signature)
    options = tf.data.Options()
    options.autotune.enabled = False  # It would add a read-ahead of its own choosing.
    dataset = (
        reverb.TrajectoryDataset(
            address,
            table,
            dtypes=tuple(spec.dtype for spec in specs),
            shapes=tuple(spec.shape for spec in specs),
            max_in_flight_samples_per_worker=min(batch_size, 512),
            num_workers_per_iterator=1,  # One worker keeps a queue's order.
            rate_limiter_timeout_ms=_PATIENCE_MS,
        )
        .batch(batch_size)
        .with_options(options)
    )
    held = None  # A timeout ends the iterator with a short batch, whose items start the next one.
    while not closed.is_set():
        for sample in dataset.as_numpy_iterator():
            info = SampleInfo(*(getattr(sample.info, field) for field in SampleInfo._fields))
            batch = ReplaySample(info, unflatten(sample.data))
            held = batch if held is None else concatenate([held, batch])
            if len(held.info.key) >= batch_size:
                yield rows_of(held, slice(batch_size))
                held = rows_of(held, slice(batch_size, None)) if len(held.info.key) > batch_size else None


class Draw:
    """Exactly so many items, with no read-ahead. If another client takes them first, a later `collect` has the rest."""

    def __init__(self) -> None:
        self._worker = Worker()
        self._rows: collections.deque[list[np.ndarray]] = collections.deque()
        self._signature: Nest = None

    def is_idle(self) -> bool:
        return self._worker.wait() and not self._rows

    def start(self, native_client: Any, table: str, signature: Nest, count: int) -> None:
        def read() -> None:
            # The C++ sampler beneath `Client.sample`, which would make a round trip for each item.
            sampler = native_client.NewSampler(table, count, min(count, 512))
            for _ in range(count):
                self._rows.append(sampler.GetNextTrajectory())

        self._signature = signature
        self._worker.submit(read)

    def collect(self) -> list[ReplaySample]:
        arrived = len(self._rows)
        while not self._worker.wait(_DRAW_SECONDS) and len(self._rows) > arrived:
            arrived = len(self._rows)
        if not self._rows:
            return []
        columns = [np.stack(each) for each in zip(*(self._rows.popleft() for _ in range(len(self._rows))), strict=True)]
        data = columns[-len(tree.flatten(self._signature)) :]
        return [ReplaySample(SampleInfo(*columns[:4]), tree.unflatten_as(self._signature, data))]

    def close(self) -> None:
        self._worker.close(0.1)
