"""Turns a batch of replayed sequences back into what the actor's network saw."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from acmekit.networks.recurrent import StepInputs
from acmekit.types import CORE_STATE, TYPICAL_REWARD, Nest, Sequence, where_rows


def time_major(batch: Sequence) -> tuple[Sequence, jax.Array, Nest]:
    """The sequences as `[time, batch]` with padding zeroed, the rows that hold an observation, and the core state."""
    core_state: Nest = ()
    if isinstance(batch.extras, Mapping) and CORE_STATE in batch.extras:
        extras = dict(batch.extras)
        core_state, batch = extras.pop(CORE_STATE), batch._replace(extras=extras)
    rows = jax.tree.map(lambda leaf: jnp.swapaxes(leaf, 0, 1), batch)
    observed = rows.mask | _delayed(rows.mask)
    steps = keep(rows.mask, rows._replace(observation=()))
    return steps._replace(observation=keep(observed, rows.observation)), observed, core_state


def keep(rows: jax.Array, nest: Nest) -> Nest:
    """Zeroes the other rows, so that nothing in them, not even a NaN, reaches a loss or a gradient."""
    return jax.tree.map(lambda leaf: where_rows(rows, leaf, jnp.zeros_like(leaf)), nest)


def _delayed(rows: jax.Array) -> jax.Array:
    return jnp.concatenate([jnp.zeros_like(rows[:1]), rows[:-1]])


def replayed_inputs(batch: Sequence) -> tuple[Sequence, StepInputs, Nest]:
    """The time-major sequences, the network's inputs, and its memory before the first real step."""
    rows, observed, core_state = time_major(batch)
    follows, action, reward = _delayed(rows.mask), _delayed(rows.action), _delayed(rows.reward)
    if not core_state:
        return rows, StepInputs(rows.observation, action, reward, observed).without_history(), ()
    action = where_rows(follows, action, jnp.broadcast_to(core_state["action"], action.shape))
    reward = jnp.where(follows, reward, core_state["reward"])
    return rows, StepInputs(rows.observation, action, reward, observed), core_state["memory"]


def typical_reward(rows: Sequence, statistics: Mapping[str, Nest]) -> dict[str, jax.Array]:
    """The median of the rewards that a policy is shown: those of steps that another step follows."""
    if TYPICAL_REWARD not in statistics:
        return {}
    is_shown = rows.mask[:-1] & rows.mask[1:]
    median = jnp.nanmedian(jnp.where(is_shown, rows.reward[:-1], jnp.nan)[:, :8])
    return {TYPICAL_REWARD: jnp.where(jnp.isnan(median), statistics[TYPICAL_REWARD], median)}
