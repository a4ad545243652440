"""What the agents that sample by priority share."""

from typing import Any

import jax
import jax.numpy as jnp

from acmekit import losses
from acmekit.types import Batch, Parameters

# An item with priority 0 would never be drawn again.
MIN_PRIORITY = 1e-6


def annealed_weights(config: Any, parameters: Parameters, batch: Batch) -> jax.Array:
    """Importance weights, whose exponent rises to 1 over `importance_sampling_anneal_updates`."""
    exponent, span = config.importance_sampling_exponent, config.importance_sampling_anneal_updates
    if exponent and span:
        exponent += (1 - exponent) * jnp.minimum(1.0, parameters.updates / float(span))
    return losses.importance_weights(batch.probability, exponent)
