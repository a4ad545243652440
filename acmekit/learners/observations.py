"""Keeps the statistics of `networks.normalised` up to date, wherever they lie among the weights."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from acmekit import specs
from acmekit.errors import UsageError
from acmekit.networks import moments, normalisation
from acmekit.networks.normalisation import Surroundings
from acmekit.networks.state import name_after
from acmekit.resampling import experience_weights, representative_indices
from acmekit.trees import named_leaves
from acmekit.types import OBSERVATION_STATISTICS, Batch, Nest

# A sample has fewer observations if they are large, so that images add little to an update.
_NUMBERS_IN_SAMPLE = 2**13
_FEWEST_OBSERVATIONS, _MOST_OBSERVATIONS = 16, 256


class _Sample(NamedTuple):
    observations: jax.Array
    """`[observation, element]`"""
    is_real: jax.Array
    """False if the batch has only padding or absent agents there."""
    surroundings: Surroundings


def with_observed(params: Nest, batch: Batch, is_due: jax.Array | bool = True) -> Nest:
    """The weights of any networks, whose statistics of observations have taken in a batch if that `is_due`."""
    entries, structure = jax.tree_util.tree_flatten_with_path(params)
    leaves = [leaf for _, leaf in entries]
    paths = {}
    for index, (key_path, leaf) in enumerate(entries):
        path = name_after(OBSERVATION_STATISTICS, key_path)
        if path is not None and leaf.size:
            paths[index] = path
    arrays = {index: leaves[index] for index in paths}

    def updated() -> dict[int, jax.Array]:
        samples = _samples(batch, set(paths.values()))
        return {index: _updated(array, paths[index], samples[paths[index]]) for index, array in arrays.items()}

    if arrays:
        for index, array in jax.lax.cond(is_due, updated, lambda: arrays).items():
            leaves[index] = array
    return structure.unflatten(leaves)


def _updated(array: jax.Array, path: str, sample: _Sample) -> jax.Array:
    """One normaliser's array, which has leading axes if each of several agents or critics has its own."""
    observations = sample.observations
    size = array.shape[-1]
    if size != observations.shape[1] and not (size == 1 and observations.dtype == jnp.uint8):
        raise _not_found(path)

    def rule(one: jax.Array) -> jax.Array:
        if moments.are_moments(one):
            return moments.updated(one, observations)
        return normalisation.updated(one, observations, sample.surroundings)

    each = jax.vmap(rule)(array.reshape(-1, *array.shape[-2:]))
    return jnp.where(sample.is_real, each.reshape(array.shape), array)


def _samples(batch: Batch, paths: set[str]) -> dict[str, _Sample]:
    """A sample of the observations at each of these paths."""
    leaves = named_leaves(specs.without_masks(getattr(batch.data, "observation", ())))
    for path in paths - leaves.keys():
        raise _not_found(path)
    if _is_team(batch.data.observation):
        del leaves["presence"]
    drawn = {path: _drawn(batch, path, leaf) for path, leaf in leaves.items() if leaf.size}
    # Bytes come to a size of 1 together, and are never magnified one by one.
    elements = {path: 1 if each.dtype == jnp.uint8 else each.shape[1] for path, (each, _) in drawn.items()}
    deviations = jnp.stack(
        [1.0 if each.dtype == jnp.uint8 else each.astype(jnp.float32).std(0).max() for each, _ in drawn.values()]
    )
    samples = {}
    for index, (path, (observations, is_real)) in enumerate(drawn.items()):
        others = Surroundings(sum(elements.values()) - elements[path], deviations.at[index].set(0).max())
        samples[path] = _Sample(observations, is_real, others)
    return samples


def _drawn(batch: Batch, path: str, leaf: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Observations, `[observation, element]`, that stand for the experience, and whether there are any."""
    weights = experience_weights(batch.probability, _real_observations(batch.data, path))
    observations = leaf.reshape(len(weights), -1)
    count = min(max(_NUMBERS_IN_SAMPLE // observations.shape[1], _FEWEST_OBSERVATIONS), _MOST_OBSERVATIONS)
    return observations[representative_indices(weights, min(count, 2 * len(weights)))], weights.any()


def _is_team(observation: Nest) -> bool:
    return isinstance(observation, dict) and {"agents", "presence"} <= observation.keys()


def _not_found(path: str) -> UsageError:
    return UsageError(
        f"a network normalises an input that the items do not hold at {f'observation/{path}'.rstrip('/')}.\n"
        "For a part of the observation, give its path to encode or normalised. Otherwise pass normalise=False."
    )


def _real_observations(items: Nest, path: str) -> jax.Array:
    """True for each observation that is neither a sequence's padding nor an absent agent's."""
    observation = items.observation
    is_team = _is_team(observation)
    if hasattr(items, "mask"):
        # The row after the last step holds an observation too.
        is_real = items.mask | jnp.pad(items.mask[:, :-1], [(0, 0), (1, 0)])
    else:
        rewards = getattr(items, "reward", 0.0)
        leading = jnp.shape(rewards)[: -1 if is_team else None] or jax.tree.leaves(observation)[0].shape[:1]
        is_real = jnp.ones(leading, bool)
    if not is_team:
        return is_real
    start = 0
    for name, group in sorted(observation["agents"].items()):
        stop = start + jax.tree.leaves(group)[0].shape[is_real.ndim]
        if f"{path}/".startswith(f"agents/{name}/"):
            return is_real[..., None] & (observation["presence"][..., start:stop] != specs.ABSENT)
        start = stop
    return is_real
