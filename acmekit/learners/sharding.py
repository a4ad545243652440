"""Data parallelism: every device holds the learner's whole state, and a share of each update's batch.

The update is written as for one device. XLA partitions it and sums over the devices wherever it sums over the batch, so
gradients, batch statistics and random numbers are those of the whole batch.
"""

import logging
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from acmekit.settings import spelled
from acmekit.system.logs import warn_once
from acmekit.types import Batch, Nest

_log = logging.getLogger(__name__)


class BatchSharding:
    """Places a learner's state and batches on several devices."""

    def __init__(self, devices: Sequence[jax.Device]) -> None:
        self._devices = devices
        mesh = Mesh(np.array(devices), ("batch",))
        self.replicated = NamedSharding(mesh, PartitionSpec())
        """The sharding that gives every device the whole array."""
        self._by_item = NamedSharding(mesh, PartitionSpec(None, "batch"))

    def replicate(self, pytree: Nest) -> Nest:
        """The arrays, whole on every device."""
        return jax.device_put(pytree, self.replicated)

    def on_first_device(self, pytree: Nest) -> Nest:
        """The arrays on one device, so that a function of them runs only there."""
        return jax.device_put(pytree, self._devices[0])

    def shard(self, batches: Batch) -> Batch:
        """Arrays of shape `[update, batch, ...]`, sharded along the batch. One that does not divide is replicated.

        Sharding a flat super-batch would give each device whole updates, which the devices would then have to exchange.
        """
        if not self._divides(batches.probability):
            warn_once(
                _log,
                "a dataset element of %s items cannot be split over %s devices, so each computes all of it; "
                "have make_dataset_iterator yield batch_size items or a multiple",
                batches.probability.size,
                len(self._devices),
            )
        shardings = jax.tree.map(lambda leaf: self._by_item if self._divides(leaf) else self.replicated, batches)
        return jax.device_put(batches, shardings)

    def _divides(self, leaf: np.ndarray | jax.Array) -> bool:
        return leaf.ndim > 1 and leaf.shape[1] % len(self._devices) == 0


def over_local_devices(batch_size: int) -> BatchSharding | None:
    """A sharding over the most local devices that can share a batch equally, or None if that is one device."""
    devices = jax.local_devices()
    if len(devices) == 1:
        return None
    used = max(count for count in range(1, len(devices) + 1) if batch_size % count == 0)
    if used == len(devices):
        _log.info(f"the learner splits each batch of {batch_size:,} over {used} devices")
    else:
        _log.warning(
            f"the learner uses {used} of {len(devices)} devices, as they must share each batch of {batch_size:,} "
            f"equally; to use all, make {spelled('batch_size')} a multiple of {len(devices)}"
        )
    return BatchSharding(devices[:used]) if used > 1 else None
