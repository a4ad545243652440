"""The layer that takes observations out of their units."""

import math
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from acmekit import specs
from acmekit.normalisers import format_1
from acmekit.trees import named_leaves
from acmekit.types import OBSERVATION_STATISTICS, Nest

_LINEAR_RANGE = 4.0


class Statistics(NamedTuple):
    """The rows of a normaliser's array. Each has an entry for every element of the observation."""

    samples: jax.Array
    """How many samples of observations it has taken in."""
    varied_samples: jax.Array
    """In how many of those the element varied."""
    centre: jax.Array
    gain: jax.Array


def normalised(spec: Nest, observation: Nest, path: str = "") -> Nest:
    """Observations with a typical size of at most 1, whatever their units. Call it inside a Haiku function.

    Each element is centred and scaled, and values far from the centre are compressed by a logarithm. Bytes are only
    scaled, all by one factor. Categories and flags stay as they are. The statistics lie among the network's weights,
    where the learner finds and updates them.

    Args:
        spec: The spec of one observation.
        observation: Each leaf `[..., *shape]`, with any leading axes.
        path: Where these lie in the environment's observation, such as "sensors/left", if they are only a part of it.

    Returns:
        A pytree of the same structure and shapes.
    """
    spec, observation = specs.without_masks((spec, observation))
    leaves, structure = jax.tree.flatten(observation)
    results = []
    for (name, leaf_spec), leaf in zip(named_leaves(spec).items(), leaves, strict=True):
        if has_units(leaf_spec):
            leaf = _normalised_leaf(leaf_spec, leaf, "/".join(filter(None, [path, name])))
        results.append(leaf)
    return structure.unflatten(results)


def has_units(spec: specs.Array) -> bool:
    """Whether an observation holds amounts, rather than categories, or flags that are 0 or 1."""
    if hasattr(spec, "num_values") or spec.dtype == bool or 0 in spec.shape:
        return False
    low, high = specs.bounds(spec)
    is_flags = np.issubdtype(spec.dtype, np.integer) and low.min() >= 0 and high.max() <= 1
    return not is_flags


def unnormalised(spec: specs.Array, leaf: jax.Array) -> jax.Array:
    """An observation as float32, in which bytes are divided by the largest value that their spec allows."""
    leaf = jnp.asarray(leaf, jnp.float32)
    return leaf / max(1, np.max(getattr(spec, "maximum", 255))) if spec.dtype == np.uint8 else leaf


def _normalised_leaf(spec: specs.Array, leaf: jax.Array, path: str) -> jax.Array:
    array = _statistics_among_weights(spec, OBSERVATION_STATISTICS + path)
    if not array.size:
        return unnormalised(spec, leaf)
    values = jnp.asarray(leaf, jnp.float32)
    if format_1.holds_moments(array):
        values = format_1.standardised(spec, array, values)
    elif spec.dtype == np.uint8:
        values *= Statistics(*array).gain[0]
    else:
        statistics = Statistics(*array.reshape(len(array), *spec.shape))
        values = _compressed((values - statistics.centre) * statistics.gain)
    # A learner other than the shared one never updates the statistics, and its network must not be blind.
    has_seen_any = array[0, 0] >= 1
    return jnp.where(has_seen_any, values, unnormalised(spec, leaf))


def _statistics_among_weights(spec: specs.Array, name: str) -> jax.Array:
    """A normaliser's array as it was stored. It is empty for weights that were trained without one."""
    if hk.running_init():
        size = 1 if spec.dtype == np.uint8 else math.prod(spec.shape)
        return hk.get_parameter(name, (len(Statistics._fields), size), jnp.float32, jnp.zeros)
    stored = hk.get_params().get(hk.current_name(), {}).get(name, jnp.zeros(0))
    return jax.lax.stop_gradient(jnp.asarray(stored))


def _compressed(values: jax.Array) -> jax.Array:
    """The values, except that what lies beyond the linear range is replaced by its logarithm."""
    near = jnp.clip(values, -_LINEAR_RANGE, _LINEAR_RANGE)
    excess = jnp.minimum(jnp.abs(values - near), np.finfo(np.float32).max)
    return near + jnp.sign(values) * jnp.log(1 + excess)
