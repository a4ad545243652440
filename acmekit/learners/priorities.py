"""What the agents that sample by priority share."""

from typing import Protocol

import jax
import jax.numpy as jnp

from acmekit import losses
from acmekit.types import Batch, Parameters

# An item with priority 0 would never be drawn again.
MIN_PRIORITY = 1e-6
MAX_NORMALISED_PRIORITY = 100.0


class ImportanceSamplingConfig(Protocol):
    """The settings that `annealed_weights` reads."""

    @property
    def importance_sampling_exponent(self) -> float:
        """The weights' exponent at the start; 0 turns them off."""

    @property
    def importance_sampling_anneal_updates(self) -> int:
        """Gradient updates over which that exponent rises to 1; 0 keeps it fixed."""


def annealed_weights(config: ImportanceSamplingConfig, parameters: Parameters, batch: Batch) -> jax.Array:
    """Importance weights, `[batch]`, whose exponent rises to 1 over `importance_sampling_anneal_updates`."""
    start = config.importance_sampling_exponent
    span = config.importance_sampling_anneal_updates
    if not (start and span):
        return losses.importance_weights(batch.probability, start)
    progress = jnp.minimum(1.0, parameters.updates / float(span))
    return losses.importance_weights(batch.probability, start + (1 - start) * progress)
