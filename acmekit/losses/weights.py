"""The correction for prioritised sampling."""

import jax


def importance_weights(probability: jax.Array, exponent: float | jax.Array) -> jax.Array:
    """The weights that correct a loss for prioritised sampling (Schaul et al., 2016).

    Args:
        probability: The probability with which each item was drawn, `[batch]`.
        exponent: How much to correct, from 0 for not at all to 1 for fully.

    Returns:
        The weights, `[batch]`, divided by the batch's largest, which cancels the table's size.
    """
    return (probability.min() / probability) ** exponent
