"""Action distributions."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from acmekit import specs

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


class TanhGaussian(NamedTuple):
    """A diagonal Gaussian squashed into ±1. The last axis is the action's."""

    mean: jax.Array
    log_std: jax.Array

    def sample_and_log_prob(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A reparameterised sample and its log-density."""
        noise = jax.random.normal(key, self.mean.shape)
        raw = self.mean + jnp.exp(self.log_std) * noise
        # log(1 − tanh² u), in a form that stays finite where tanh rounds to ±1.
        log_slope = 2 * (math.log(2) - raw - jax.nn.softplus(-2 * raw))
        return jnp.tanh(raw), (-0.5 * noise**2 - self.log_std - _LOG_ROOT_TWO_PI - log_slope).sum(-1)

    def mode(self) -> jax.Array:
        return jnp.tanh(self.mean)


def to_bounds(spec: specs.Array, unit: jax.Array) -> jax.Array:
    """Flat actions in ±1, in the shape and bounds of the spec."""
    low, high = specs.bounds(spec)
    unit = unit.reshape(*unit.shape[:-1], *spec.shape)
    return jnp.clip(low + (unit + 1) * (high - low) / 2, low, high)


def from_bounds(spec: specs.Array, action: jax.Array) -> jax.Array:
    """The inverse of `to_bounds`."""
    low, high = specs.bounds(spec)
    unit = (2 * action - low - high) / jnp.where(high > low, high - low, 1.0)
    return unit.reshape(*unit.shape[: unit.ndim - len(spec.shape)], -1)
