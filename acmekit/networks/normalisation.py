"""The layer that takes observations out of their units, and the rule by which its statistics follow the experience."""

import math
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from acmekit import specs
from acmekit.networks import moments
from acmekit.trees import named_leaves
from acmekit.types import OBSERVATION_STATISTICS, Nest

_LINEAR_RANGE = 4.0
_FULLY_MAGNIFIED_ELEMENTS = 3
_MOST_FLATTENING = 5.0
# The 25%, 50% and 95% quantiles of a normal distribution's absolute deviations.
_NORMAL_QUARTILE, _NORMAL_MEDIAN, _NORMAL_TAIL = 0.3186, 0.6745, 1.96
_SMALLEST_UNIT = 1e-30
_LEAST_SHARE = 0.01  # Of the newest sample in the statistics, so that they forget.


class Statistics(NamedTuple):
    """The rows of a normaliser's array. Each has an entry for every element of the observation."""

    samples: jax.Array
    """How many samples of observations it has taken in."""
    varied_samples: jax.Array
    """In how many of those the element varied."""
    centre: jax.Array
    gain: jax.Array


class Surroundings(NamedTuple):
    """What an observation has beside one of its arrays: the number of elements, and their largest deviation."""

    elements: int
    deviation: jax.Array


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
    if moments.are_moments(array):
        values = moments.standardised(spec, array, values)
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


@jax.jit  # Networks that see the same observations share one trace.
def updated(array: jax.Array, observations: jax.Array, surroundings: Surroundings) -> jax.Array:
    """A normaliser's array once it has taken in a sample of observations, `[observation, element]`."""
    old = Statistics(*array)
    if observations.dtype == np.uint8 and len(old.gain) == 1:
        return jnp.stack(_with_bytes(old, observations))
    return jnp.stack(_with_amounts(old, observations.astype(jnp.float32), surroundings))


def _with_bytes(old: Statistics, observations: jax.Array) -> Statistics:
    """Bytes are pixels or codes, which share one unit and whose 0 means nothing. The largest recent one becomes 1."""
    largest = observations.max().astype(jnp.float32)
    remembered = jnp.where(old.samples > 0, 1 / old.gain, 0.0)
    unit = jnp.maximum(largest, remembered + _LEAST_SHARE * (largest - remembered))
    new = old._replace(samples=old.samples + 1, gain=1 / jnp.maximum(unit, 1))
    return jax.tree.map(lambda new, old: jnp.where(largest > 0, new, old), new, old)


def _with_amounts(old: Statistics, observations: jax.Array, surroundings: Surroundings) -> Statistics:
    count = len(observations)
    ordered = jnp.sort(observations, axis=0)
    median = ordered[count // 2]
    middle_half = ordered[count // 4 : count - count // 4]
    centre = median + jnp.mean(middle_half - median, axis=0)  # In this form a constant is its own centre, exactly.

    # Deviations of zero are left out, so that an element which is seldom on is measured by its size when it is.
    deviations = jnp.sort(jnp.abs(observations - median), axis=0)
    varies = deviations[-1] > 0
    narrow = _quantile(deviations, deviations > 0, 0.5) / _NORMAL_MEDIAN
    wide = _quantile(deviations, deviations > 0, 0.95) / _NORMAL_TAIL

    # Readings near zero stay readable, however often a far code for "no reading" stands in for them.
    sizes = jnp.sort(jnp.abs(observations), axis=0)
    small = _quantile(sizes, jnp.diff(sizes, axis=0, prepend=0) > 0, 0.25) / _NORMAL_QUARTILE
    would_be_flattened = jnp.abs(centre) + narrow > _MOST_FLATTENING * small
    centre = jnp.where(would_be_flattened, 0.0, centre)
    narrow = jnp.where(would_be_flattened, jnp.minimum(narrow, jnp.maximum(1, small)), narrow)

    # Shrinking goes by the typical deviation and magnifying by a large one, so that neither is done in doubt.
    shift = jnp.where(old.samples > 0, jnp.abs(centre - old.centre), 0.0)
    narrow, wide = jnp.maximum(narrow, shift), jnp.maximum(wide, shift)
    unit = jnp.clip(1.0, jnp.minimum(narrow, wide), jnp.maximum(narrow, wide))
    unit = _with_less_noise(jnp.maximum(unit, _SMALLEST_UNIT), varies, surroundings)

    samples, varied_samples = old.samples + 1, old.varied_samples + varies
    share = jnp.maximum(1 / jnp.where(varied_samples > 0, varied_samples, samples), _LEAST_SHARE)
    gain = jnp.where(old.samples > 0, old.gain, 1.0)
    # A geometric mean forgets a sample that is a million times too wide as fast as one that is too narrow.
    gain = jnp.where(varies, gain ** (1 - share) / unit**share, gain)
    centre = jnp.where(varies | (varied_samples == 0), old.centre + share * (centre - old.centre), old.centre)
    return Statistics(samples, varied_samples, centre, gain)


def _quantile(ordered: jax.Array, is_counted: jax.Array, share: float) -> jax.Array:
    """In each sorted column, the first value up to which this share of the counted ones lie."""
    counted = np.tril(np.ones((len(ordered), len(ordered)), np.float32)) @ is_counted
    return jnp.min(jnp.where(counted >= share * counted[-1], ordered, jnp.inf), axis=0)


def _with_less_noise(units: jax.Array, varies: jax.Array, surroundings: Surroundings) -> jax.Array:
    """Units that magnify small elements less where the observation is usable as it is, since they may be only noise.

    The more elements it has, and the nearer its largest unit is to 1, the smaller the size to which they are brought.
    """
    largest = jnp.maximum(jnp.max(jnp.where(varies, units, _SMALLEST_UNIT)), surroundings.deviation)
    share = _FULLY_MAGNIFIED_ELEMENTS / (len(units) + surroundings.elements)
    size = jnp.minimum(1, share * jnp.maximum(largest, 1 / largest)) ** 2
    return jnp.maximum(units, jnp.minimum(1, units / size))
