"""Prioritised replay (Schaul et al., 2016): the correction for its bias, and the floor on priorities."""

import jax
import jax.numpy as jnp

MIN_PRIORITY = 1e-6
"""Added to every priority, as an item with priority 0 would never be drawn again."""


def importance_weights(probability: jax.Array, exponent: float | jax.Array) -> jax.Array:
    """The weights that correct a loss for prioritised sampling (Schaul et al., 2016).

    Args:
        probability: The probability with which each item was drawn, `[batch]`.
        exponent: How much to correct, from 0 for not at all to 1 for fully.

    Returns:
        The weights, `[batch]`, divided by the batch's largest, which cancels the table's size.
    """
    return (probability.min() / probability) ** exponent


def annealed_exponent(start: float, anneal_updates: int, updates: jax.Array) -> float | jax.Array:
    """The exponent of the importance weights, which rises linearly to 1.

    Args:
        start: The exponent at the first update. 0 turns the weights off for good.
        anneal_updates: The gradient updates over which it rises. 0 keeps it fixed.
        updates: The gradient updates so far, `[]`.

    Returns:
        The exponent, `[]`.
    """
    if not (start and anneal_updates):
        return start
    progress = jnp.minimum(1.0, updates / float(anneal_updates))
    return start + (1 - start) * progress
