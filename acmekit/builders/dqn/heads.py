"""What DQN's network predicts of each action's return, and the loss of each kind of prediction."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax

from acmekit.builders.dqn.config import DQNConfig
from acmekit.losses.distributional import categorical_loss, quantile_loss

_PUBLISHED_BOUND = 10.0  # For rewards of ±1 that are rare, as in Atari.
_WIDEST_BOUND = 100.0

Unnormalise = Callable[[jax.Array], jax.Array]
"""Gives normalised returns the task's own units."""


class Backup(NamedTuple):
    """A batch of Bellman backups, which move the prediction for `a_tm1` to `r_t + discount_t × policy_t · target_t`."""

    online_tm1: jax.Array
    """The online network's outputs at the transitions' starts, `[batch, actions, *shape]`."""
    a_tm1: jax.Array
    """The actions taken, one-hot, `[batch, actions]`."""
    r_t: jax.Array
    discount_t: jax.Array
    policy_t: jax.Array
    """The probability of each next action, `[batch, actions]`."""
    target_t: jax.Array
    """The target network's outputs at the transitions' ends, `[batch, actions, *shape]`."""
    td_errors: jax.Array
    """The errors of the mean returns, `[batch]`."""


class ItemLosses(NamedTuple):
    """Each transition's loss and priority, `[batch]`."""

    losses: jax.Array
    priorities: jax.Array


class Head(Protocol):
    """The meaning of a Q-network's outputs, `[batch, actions, *shape]`."""

    shape: tuple[int, ...]

    def q_values(self, outputs: jax.Array) -> jax.Array:
        """The mean returns, `[batch, actions]`."""

    def distribution(self, outputs: jax.Array, unnormalise: Unnormalise) -> dict[str, jax.Array]:
        """What a loaded policy shows of the returns' distribution, by name."""

    def losses(self, backup: Backup) -> ItemLosses:
        """The losses of the online network's outputs against the target's."""


class MeanHead:
    """Action values, with the Huber loss (Mnih et al., 2015)."""

    def __init__(self, config: DQNConfig) -> None:
        self.shape: tuple[int, ...] = ()
        self._delta = config.huber_loss_parameter

    def q_values(self, outputs: jax.Array) -> jax.Array:
        return outputs

    def distribution(self, outputs: jax.Array, unnormalise: Unnormalise) -> dict[str, jax.Array]:
        return {}

    def losses(self, backup: Backup) -> ItemLosses:
        return ItemLosses(optax.huber_loss(backup.td_errors, delta=self._delta), jnp.abs(backup.td_errors))


class CategoricalHead:
    """Logits of evenly spaced returns (Bellemare et al., 2017). The loss is also the priority, as in Rainbow."""

    def __init__(self, config: DQNConfig) -> None:
        self.shape: tuple[int, ...] = (config.num_atoms,)
        self._atoms = np.linspace(*_return_bounds(config), config.num_atoms, dtype=np.float32)

    def q_values(self, outputs: jax.Array) -> jax.Array:
        return jnp.sum(jax.nn.softmax(outputs) * self._atoms, axis=-1)

    def distribution(self, outputs: jax.Array, unnormalise: Unnormalise) -> dict[str, jax.Array]:
        atoms = jnp.broadcast_to(self._atoms, (len(outputs), len(self._atoms)))
        return {"atoms": unnormalise(atoms), "probabilities": jax.nn.softmax(outputs)}

    def losses(self, backup: Backup) -> ItemLosses:
        logits_tm1 = _average_over_actions(backup.a_tm1, backup.online_tm1)
        probabilities_t = _average_over_actions(backup.policy_t, jax.nn.softmax(backup.target_t))
        batched_loss = jax.vmap(categorical_loss, in_axes=(0, None, 0, 0, 0))
        divergences = batched_loss(logits_tm1, jnp.asarray(self._atoms), backup.r_t, backup.discount_t, probabilities_t)
        return ItemLosses(divergences, jnp.abs(divergences))  # Rounding can leave one just below zero.


class QuantileHead:
    """Quantiles of the return, with the quantile Huber loss (Dabney et al., 2018)."""

    def __init__(self, config: DQNConfig) -> None:
        self.shape: tuple[int, ...] = (config.num_atoms,)
        self._kappa = config.huber_loss_parameter

    def q_values(self, outputs: jax.Array) -> jax.Array:
        return outputs.mean(-1)

    def distribution(self, outputs: jax.Array, unnormalise: Unnormalise) -> dict[str, jax.Array]:
        return {"quantiles": unnormalise(outputs)}

    def losses(self, backup: Backup) -> ItemLosses:
        quantiles_t = _average_over_actions(backup.policy_t, backup.target_t)
        targets = backup.r_t[:, None] + backup.discount_t[:, None] * quantiles_t
        quantiles_tm1 = _average_over_actions(backup.a_tm1, backup.online_tm1)
        batched_loss = jax.vmap(functools.partial(quantile_loss, kappa=self._kappa))
        return ItemLosses(batched_loss(quantiles_tm1, targets), jnp.abs(backup.td_errors))


def make_head(config: DQNConfig) -> Head:
    if config.value_head == "categorical":
        return CategoricalHead(config)
    if config.value_head == "quantile":
        return QuantileHead(config)
    return MeanHead(config)


def _average_over_actions(probabilities: jax.Array, outputs: jax.Array) -> jax.Array:
    """The outputs, `[batch, actions, atoms]`, averaged with these probabilities, `[batch, actions]`."""
    return jnp.sum(probabilities[..., None] * outputs, axis=1)


def _return_bounds(config: DQNConfig) -> tuple[float, float]:
    """Those given, or else the return from a normalised reward of ±1 in every transition, within 10 to 100."""
    if config.return_bounds:
        return config.return_bounds
    bound = _PUBLISHED_BOUND
    if config.reward_normaliser():
        horizon = 1 / max(1 - config.discount**config.n_step, 1 / _WIDEST_BOUND)
        bound = max(bound, horizon)
    return -bound, bound
