"""Reads batches from one Reverb table."""

import threading
from collections.abc import Iterator

import jax
import numpy as np
import reverb
import tensorflow as tf
import tree

from acmekit.replay.samples import ReplaySample, SampleInfo
from acmekit.trees import Nest

# A read that waits for the limiter cannot be cancelled, so it gives up this often to see whether it should go on.
_PATIENCE_MS = 250


def read_batches(
    address: str, table: str, signature: Nest, batch_size: int, closed: threading.Event
) -> Iterator[ReplaySample]:
    """Yields batches until `closed` is set."""
    specs = tree.flatten(signature)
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
            batch = ReplaySample(info, tree.unflatten_as(signature, sample.data))
            held = batch if held is None else jax.tree.map(lambda *parts: np.concatenate(parts), held, batch)
            if len(held.info.key) >= batch_size:
                yield _rows(held, slice(batch_size))
                held = _rows(held, slice(batch_size, None)) if len(held.info.key) > batch_size else None


def _rows(sample: ReplaySample, rows: slice) -> ReplaySample:
    return jax.tree.map(lambda leaf: leaf[rows], sample)
