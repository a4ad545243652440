"""Takes rewards out of their units, in ways that leave the best policy as it is."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from acmekit import specs
from acmekit.types import CORE_STATE, Nest

__all__: list[str] = []

REWARD_STATISTICS = "reward_statistics"
"""The part that holds the number of non-zero rewards so far, their unit, their offset, and whether they have varied."""

_LARGE_OFFSET = 20  # Times the spread around it.
_ROUNDING = 4e-7  # A few times the error of a discount in float32.


@dataclasses.dataclass(frozen=True)
class RewardNormaliser:
    """Has the learner give its losses rewards of a typical size of 1. Give it to the `Part` that predicts values.

    Rewards are divided by their unit: the root mean square of all those so far that were not zero. If the first
    rewards that vary lie far from zero for their spread, and no termination depends on that, their mean is taken off
    too. Rewards that are all the same keep it, as exploration may rely on their sign.

    Attributes:
        discount: The discount γ that the losses apply on top of the items' own.
    """

    discount: float

    def initial_statistics(self) -> np.ndarray:
        """The statistics before any reward, which change nothing."""
        return np.array([0, 1, 0, 0], np.float32)

    def updated(self, statistics: jax.Array, items: Nest) -> jax.Array:
        """The statistics once they have taken in a batch of transitions or sequences."""
        count, unit, offset, has_varied = statistics
        is_real = _real_steps(items)
        rewards = jnp.where(is_real, items.reward, 0.0)
        steps = jnp.where(is_real, self._steps_covered(items), 0.0)
        if self.discount < 1:
            constant, varies, is_large = self._constant_in(rewards, steps)
            is_found = varies & is_large & (has_varied == 0)
            offset = jnp.where(is_found, constant, offset)
            count = jnp.where(is_found, 0.0, count)
            has_varied = jnp.maximum(has_varied, varies)
        rewards -= offset * steps
        added = jnp.count_nonzero(rewards)
        mean_square = unit**2 * (count / (count + added)) + jnp.sum(rewards**2) / (count + added)
        unit = jnp.where(mean_square > 0, jnp.sqrt(mean_square), unit)
        unit = jnp.where(jnp.isinf(unit), jnp.nan, unit)  # This fails the run, where infinity would erase each reward.
        return jnp.stack([count + added, unit, offset, has_varied])

    def normalised(self, statistics: jax.Array, items: Nest) -> Nest:
        """The items with normalised rewards, among them the one that a recurrent state carries."""
        _, unit, offset, _ = statistics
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

    def _constant_in(self, rewards: jax.Array, steps: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The reward for each step that explains these best, whether it leaves any rest, and whether it dwarfs that."""
        constant = jnp.sum(rewards * steps) / jnp.sum(steps**2)
        rest = rewards - constant * steps
        varies = jnp.abs(rest).max() > jnp.abs(rewards).max() * _ROUNDING / (1 - self.discount)
        is_large = jnp.sum(rewards**2) > _LARGE_OFFSET**2 * jnp.sum(rest**2)
        return constant, varies, is_large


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


def for_another_task(statistics: jax.Array) -> jax.Array:
    """Statistics that keep their unit only until the next reward, which may be in other units."""
    return jnp.zeros_like(statistics).at[1].set(unit_of(statistics))


def unit_of(statistics: jax.Array) -> jax.Array:
    """What a normalised reward of 1 is worth in the task's own units."""
    return statistics[1]


def step_reward(statistics: jax.Array, reward: jax.Array) -> jax.Array:
    """The reward of one step that ended no episode, normalised. Exactly 0, as at an episode's start, stays 0."""
    _, unit, offset, _ = statistics
    return jnp.where(reward == 0, 0.0, (reward - offset) / unit)


def in_own_units(params: Mapping[str, Nest], values: jax.Array, discount: float) -> jax.Array:
    """Values that a policy with these weights has learned, as discounted returns in the task's own units."""
    if REWARD_STATISTICS not in params:
        return values
    _, unit, offset, _ = params[REWARD_STATISTICS]
    return values * unit + (offset / (1 - discount) if discount < 1 else 0.0)
