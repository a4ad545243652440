"""The correction for prioritised sampling."""

import jax


def importance_weights(probability: jax.Array, exponent: float | jax.Array) -> jax.Array:
    """Schaul et al. (2016), divided by the batch's largest weight, which cancels the table's size."""
    return (probability.min() / probability) ** exponent
