"""Takes rewards out of their units, in ways that leave the best policy as it is."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from acmekit import specs
from acmekit.resampling import experience_weights, representative_indices
from acmekit.types import CORE_STATE, REWARD_STATISTICS, Batch, Nest

__all__: list[str] = []

_OCTAVES = np.arange(-64, 64)
"""The histogram has a bin for the rewards from each of these powers of two to the next."""
_HEADER = 4
"""The statistics begin with a count of batches, the unit, the offset and a spare number. The histogram follows."""
# A reward is rare if it is among the largest 1%, or among the largest 10% and 256 times the rest.
_COMMON_SHARE, _BULK_SHARE, _OCTAVES_ABOVE_BULK = 0.99, 0.9, 8
_FORGOTTEN_SHARE = 1e-7
_LARGEST_MAGNIFIED_REWARD = 10.0
_REWARDS_IN_SAMPLE = 64


@dataclasses.dataclass(frozen=True)
class RewardNormaliser:
    """Has the learner give its losses rewards of a typical size of 1. Give it to the `Part` that predicts values.

    Rewards are divided by their unit: the root mean square of the recent ones that were not zero. Where rare large
    rewards and the common ones disagree on that, the unit is the number between them that is nearest to 1. A wage
    that every step pays is taken off first, as long as no episode has terminated.

    Attributes:
        discount: The discount γ that the losses apply on top of the items' own.
    """

    discount: float

    def initial_statistics(self, unit: float = 1.0) -> np.ndarray:
        """The statistics before any reward. They keep their unit only until the first."""
        return np.concatenate([[0, unit, 0, 0], np.zeros(2 * len(_OCTAVES))], dtype=np.float32)

    def updated(self, statistics: jax.Array, batch: Batch, forgetting: float) -> jax.Array:
        """The statistics once they have forgotten a share of the past, and taken in a batch of any items."""
        if len(statistics) == _HEADER:  # A run that was begun in format 1 keeps the unit that its weights know.
            return statistics
        count, unit, old_offset, spare = statistics[:_HEADER]
        items = batch.data
        weights = experience_weights(batch.probability, _real_steps(items))
        steps = jnp.broadcast_to(self._steps_covered(items), items.reward.shape).ravel()
        rewards = jnp.where(weights > 0, items.reward.ravel(), 0.0)

        offset = old_offset
        if self.discount < 1:
            may_have_wage = ((count == 0) | (offset > 0)) & weights.any()
            terminates = ((jnp.broadcast_to(items.discount, items.reward.shape).ravel() == 0) & (weights > 0)).any()
            ceiling = jnp.where(terminates, 0.0, jnp.where(count == 0, jnp.inf, offset))
            offset = jax.lax.cond(may_have_wage, lambda: _wage(rewards / steps, weights, ceiling), lambda: offset)
        kept = jnp.where((old_offset > 0) & (offset == 0), 0.0, 1 - forgetting)

        histogram = kept * statistics[_HEADER:].reshape(2, -1) + _histogram(rewards - offset * steps, weights)
        unit = jnp.where(histogram[0].any(), _unit(histogram, offset), unit)
        return jnp.concatenate([jnp.stack([count + weights.any(), unit, offset, spare]), histogram.ravel()])

    def normalised(self, statistics: jax.Array, items: Nest) -> Nest:
        """The items with normalised rewards, among them the one that a recurrent state carries."""
        unit, offset = statistics[1:3]
        rewards = (items.reward - offset * self._steps_covered(items)) / unit
        items = items._replace(reward=jnp.where(_real_steps(items), rewards, items.reward))
        core_state = items.extras.get(CORE_STATE) if isinstance(getattr(items, "extras", ()), Mapping) else None
        if isinstance(core_state, Mapping) and {"action", "memory", "reward"} == set(core_state):
            core_state = {**core_state, "reward": step_reward(statistics, core_state["reward"])}
            items = items._replace(extras={**items.extras, CORE_STATE: core_state})
        return items

    def _steps_covered(self, items: Nest) -> jax.Array:
        """The discounted number of steps for which each reward stands. After a termination, that is all the rest.

        Taking this many offsets from each reward lowers every value by the same amount (Ng et al., 1999).
        """
        if self.discount == 1:
            return jnp.ones_like(items.reward)
        return (1 - self.discount * items.discount) / (1 - self.discount)


def _wage(rewards: jax.Array, weights: jax.Array, ceiling: jax.Array) -> jax.Array:
    """What nearly every step pays, if that is above 1 and most of what any pays. Otherwise 0.

    A cost for each step is never taken off: it drives the search for an ending that may not have been seen yet.
    """
    ordered = jnp.sort(rewards[representative_indices(weights, _REWARDS_IN_SAMPLE)])
    low, high = ordered[_REWARDS_IN_SAMPLE // 10], ordered[-_REWARDS_IN_SAMPLE // 10]
    wage = jnp.minimum(low, ceiling)
    return jnp.where((wage > 1) & (high < 2 * wage), wage, 0.0)


def _histogram(rewards: jax.Array, weights: jax.Array) -> jax.Array:
    """For each octave, the weight of the non-zero rewards in it, and their weighted squares in its own unit."""
    mantissa, exponent = jnp.frexp(rewards)
    weights = jnp.where(rewards == 0, 0.0, weights)
    bins = jnp.clip(exponent - 1 - _OCTAVES[0], 0, len(_OCTAVES) - 1)
    return jnp.zeros((2, len(_OCTAVES))).at[:, bins].add(jnp.stack([weights, weights * (2 * mantissa) ** 2]))


def _unit(histogram: jax.Array, offset: jax.Array) -> jax.Array:
    """The unit of the rewards in a histogram. It shrinks them by the common ones, and magnifies them by them all."""
    weights, squares = histogram
    sizes = (2.0**_OCTAVES).astype(np.float32)
    share_below = (weights / weights.sum()) @ np.triu(np.ones((len(sizes), len(sizes)), np.float32), 1)
    top_of_bulk = jnp.sum(share_below < _BULK_SHARE) - 1
    is_common = (share_below < _COMMON_SHARE) & (jnp.arange(len(sizes)) <= top_of_bulk + _OCTAVES_ABOVE_BULK)
    is_remembered = weights > _FORGOTTEN_SHARE * weights.sum()

    def root_mean_square(is_counted: jax.Array) -> tuple[jax.Array, jax.Array]:
        largest = jnp.max(jnp.where(is_counted & (weights > 0), sizes, 0.0))
        total = jnp.sum(jnp.where(is_counted & (weights > 0), squares * (sizes / largest) ** 2, 0.0))
        return largest * jnp.sqrt(total / jnp.sum(jnp.where(is_counted, weights, 0.0))), largest

    common, _ = root_mean_square(is_common)
    overall, largest = root_mean_square(is_remembered)
    overall = jnp.maximum(jnp.maximum(overall, offset), largest / _LARGEST_MAGNIFIED_REWARD)
    return jnp.clip(1.0, common, jnp.maximum(common, overall))


def has_rewards(items: Nest) -> bool:
    """Whether the items are a named tuple with a reward and a discount, as those of every built-in adder are."""
    return {"reward", "discount"} <= set(getattr(items, "_fields", ()))


def _real_steps(items: Nest) -> jax.Array:
    """True for each reward that is neither a sequence's padding nor that of an agent that did not act."""
    is_real = jnp.ones(items.reward.shape, bool)
    if hasattr(items, "mask"):
        is_real &= items.mask.reshape(items.mask.shape + (1,) * (is_real.ndim - items.mask.ndim))
    observation = getattr(items, "observation", None)
    if isinstance(observation, Mapping) and {"agents", "presence"} <= observation.keys():
        is_real &= observation["presence"] == specs.ACTING
    return is_real


def unit_of(statistics: jax.Array) -> jax.Array:
    """What a normalised reward of 1 is worth in the task's own units."""
    return statistics[1]


def step_reward(statistics: jax.Array, reward: jax.Array) -> jax.Array:
    """The reward of one step that ended no episode, normalised. Exactly 0, as at an episode's start, stays 0."""
    unit, offset = statistics[1:3]
    return jnp.where(reward == 0, 0.0, (reward - offset) / unit)


def in_own_units(params: Mapping[str, Nest], values: jax.Array, discount: float) -> jax.Array:
    """Values that a policy with these weights has learned, as discounted returns in the task's own units."""
    if REWARD_STATISTICS not in params:
        return values
    unit, offset = params[REWARD_STATISTICS][1:3]
    return values * unit + (offset / (1 - discount) if discount < 1 else 0.0)
