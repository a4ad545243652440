"""The observation normaliser in runs that were begun in format 1. Their weights work with no other.

Its array has three rows: each element's count, mean and variance.
"""

import jax
import jax.numpy as jnp

from acmekit import specs

_MOST_DEVIATIONS = 10.0


def holds_moments(array: jax.Array) -> bool:
    """Whether a normaliser's array, `[..., row, element]`, is of this kind."""
    return array.shape[-2] == 3


def standardised(spec: specs.Array, array: jax.Array, observation: jax.Array) -> jax.Array:
    """An observation in clipped standard deviations from the mean, which an image has for each channel."""
    _, mean, variance = array.reshape(3, *spec.shape)
    if axes := specs.image_axes(spec):
        channel_mean = mean.mean(axes, keepdims=True)
        variance = jnp.mean(variance + (mean - channel_mean) ** 2, axes, keepdims=True)
        mean = channel_mean
    factor = jnp.where(variance > 0, jax.lax.rsqrt(variance), 0.0)
    return jnp.clip((observation - mean) * factor, -_MOST_DEVIATIONS, _MOST_DEVIATIONS)


def updated(array: jax.Array, observations: jax.Array) -> jax.Array:
    """The moments once they have taken in `[observation, element]` (Chan et al., 1979)."""
    count, mean, variance = array
    count += len(observations)
    share = len(observations) / count
    first = observations[0].astype(jnp.float32)
    differences = observations - first  # So that a constant has a variance of exactly 0.
    shift = first + differences.mean(0) - mean
    variance = (1 - share) * variance + share * differences.var(0) + (share * shift) * ((1 - share) * shift)
    return jnp.stack([count, mean + share * shift, variance])
