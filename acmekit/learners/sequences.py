"""Turns a batch of replayed sequences back into what the actor's network saw."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from acmekit.networks.recurrent import StepInputs
from acmekit.types import CORE_STATE, TYPICAL_REWARD, Nest, Sequence, where_rows


class TimeMajor(NamedTuple):
    """A batch of sequences with time as the first axis."""

    rows: Sequence
    """`[time, batch, ...]`, with the padding zeroed and without the core state."""
    observed: jax.Array
    """`[time, batch]`. True on the rows that hold an observation: the real steps, and the one after them."""
    core_state: Nest
    """`[batch, ...]`. The recurrent state before the first real step, or `()` where there is none."""


class Replayed(NamedTuple):
    """A batch of sequences, and the arguments on which to unroll a network over them."""

    rows: Sequence
    """`[time, batch, ...]`, with the padding zeroed and without the core state."""
    inputs: StepInputs
    memory: Nest
    """`[batch, ...]`. The network's memory before the first real step."""


def time_major(batch: Sequence) -> TimeMajor:
    """Sequences as replay gives them, `[batch, time, ...]`, turned to `[time, batch, ...]`."""
    core_state: Nest = ()
    if isinstance(batch.extras, Mapping) and CORE_STATE in batch.extras:
        extras = dict(batch.extras)
        core_state = extras.pop(CORE_STATE)
        batch = batch._replace(extras=extras)
    rows = jax.tree.map(lambda leaf: jnp.swapaxes(leaf, 0, 1), batch)
    observed = rows.mask | _delayed(rows.mask)
    steps = keep(rows.mask, rows._replace(observation=()))
    return TimeMajor(steps._replace(observation=keep(observed, rows.observation)), observed, core_state)


def keep(rows: jax.Array, nest: Nest) -> Nest:
    """The nest, zeroed where `rows` is false, so that nothing there, not even a NaN, reaches a loss or a gradient."""
    return jax.tree.map(lambda leaf: where_rows(rows, leaf, jnp.zeros_like(leaf)), nest)


def _delayed(rows: jax.Array) -> jax.Array:
    return jnp.concatenate([jnp.zeros_like(rows[:1]), rows[:-1]])


def replayed_inputs(batch: Sequence) -> Replayed:
    """What the actor's network saw, rebuilt from sequences as replay gives them, `[batch, time, ...]`."""
    rows, observed, core_state = time_major(batch)
    follows_a_step = _delayed(rows.mask)
    action = _delayed(rows.action)
    reward = _delayed(rows.reward)
    if not core_state:
        return Replayed(rows, StepInputs(rows.observation, action, reward, observed).without_history(), ())
    action = where_rows(follows_a_step, action, jnp.broadcast_to(core_state["action"], action.shape))
    reward = jnp.where(follows_a_step, reward, core_state["reward"])
    return Replayed(rows, StepInputs(rows.observation, action, reward, observed), core_state["memory"])


def typical_reward(rows: Sequence, statistics: Mapping[str, Nest]) -> dict[str, jax.Array]:
    """The median of the rewards that a policy is shown: those of steps that another step follows."""
    if TYPICAL_REWARD not in statistics:
        return {}
    is_shown = rows.mask[:-1] & rows.mask[1:]
    median = jnp.nanmedian(jnp.where(is_shown, rows.reward[:-1], jnp.nan)[:, :8])
    return {TYPICAL_REWARD: jnp.where(jnp.isnan(median), statistics[TYPICAL_REWARD], median)}
