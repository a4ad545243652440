"""What DQN's network predicts of each action's return, and the loss of each such prediction."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax

from acmekit import losses
from acmekit.builders.dqn.config import DQNConfig

_PUBLISHED_BOUND = 10.0  # For rewards of ±1 that are rare, as in Atari.
_WIDEST_BOUND = 100.0

Unscale = Callable[[jax.Array], jax.Array]


class Step(NamedTuple):
    """A batch of transitions, as a head's loss takes them."""

    taken_tm1: jax.Array
    """The actions taken, one-hot, `[batch, actions]`."""
    r_t: jax.Array
    discount_t: jax.Array
    policy_t: jax.Array
    """The probability of each next action, `[batch, actions]`."""


class ItemLosses(NamedTuple):
    """Each transition's loss and priority, `[batch]`."""

    losses: jax.Array
    priorities: jax.Array


class Head(Protocol):
    """The meaning of a Q-network's outputs, `[batch, actions, *shape]`."""

    shape: tuple[int, ...]

    def values(self, outputs: jax.Array) -> jax.Array:
        """The mean returns, `[batch, actions]`."""

    def distribution(self, outputs: jax.Array, unscale: Unscale) -> dict[str, jax.Array]:
        """What a loaded policy shows of the returns' distribution. `unscale` gives returns the task's units."""

    def item_losses(self, outputs_tm1: jax.Array, outputs_t: jax.Array, step: Step, errors: jax.Array) -> ItemLosses:
        """The losses of the online outputs against the target's. `errors` are those of the mean returns."""


class MeanHead:
    """Action values, with the Huber loss (Mnih et al., 2015)."""

    def __init__(self, config: DQNConfig) -> None:
        self.shape: tuple[int, ...] = ()
        self._delta = config.huber_loss_parameter

    def values(self, outputs: jax.Array) -> jax.Array:
        """The outputs themselves."""
        return outputs

    def distribution(self, outputs: jax.Array, unscale: Unscale) -> dict[str, jax.Array]:
        """Nothing."""
        return {}

    def item_losses(self, outputs_tm1: jax.Array, outputs_t: jax.Array, step: Step, errors: jax.Array) -> ItemLosses:
        """The errors' Huber loss. The priority is their size."""
        return ItemLosses(optax.huber_loss(errors, delta=self._delta), jnp.abs(errors))


class CategoricalHead:
    """Logits of evenly spaced returns (Bellemare et al., 2017)."""

    def __init__(self, config: DQNConfig) -> None:
        self.shape: tuple[int, ...] = (config.num_atoms,)
        self.atoms = np.linspace(*_return_bounds(config), config.num_atoms, dtype=np.float32)

    def values(self, outputs: jax.Array) -> jax.Array:
        """The mean of each distribution."""
        return jnp.sum(jax.nn.softmax(outputs) * self.atoms, axis=-1)

    def distribution(self, outputs: jax.Array, unscale: Unscale) -> dict[str, jax.Array]:
        """The "atoms", `[batch, atoms]`, and each action's "probabilities" of them."""
        atoms = jnp.broadcast_to(self.atoms, (len(outputs), len(self.atoms)))
        return {"atoms": unscale(atoms), "probabilities": jax.nn.softmax(outputs)}

    def item_losses(self, outputs_tm1: jax.Array, outputs_t: jax.Array, step: Step, errors: jax.Array) -> ItemLosses:
        """The divergence from the projected target, which is also the priority, as in Rainbow."""
        logits_tm1 = _over_actions(step.taken_tm1, outputs_tm1)
        probabilities_t = _over_actions(step.policy_t, jax.nn.softmax(outputs_t))
        loss = jax.vmap(losses.distributional.categorical_loss, in_axes=(0, None, 0, 0, 0))
        divergences = loss(logits_tm1, jnp.asarray(self.atoms), step.r_t, step.discount_t, probabilities_t)
        return ItemLosses(divergences, jnp.abs(divergences))  # Rounding can leave one just below zero.


class QuantileHead:
    """Quantiles of the return (Dabney et al., 2018)."""

    def __init__(self, config: DQNConfig) -> None:
        self.shape: tuple[int, ...] = (config.num_atoms,)
        self._loss = functools.partial(losses.distributional.quantile_loss, kappa=config.huber_loss_parameter)

    def values(self, outputs: jax.Array) -> jax.Array:
        """The mean of each action's quantiles."""
        return outputs.mean(-1)

    def distribution(self, outputs: jax.Array, unscale: Unscale) -> dict[str, jax.Array]:
        """Each action's "quantiles"."""
        return {"quantiles": unscale(outputs)}

    def item_losses(self, outputs_tm1: jax.Array, outputs_t: jax.Array, step: Step, errors: jax.Array) -> ItemLosses:
        """The quantile Huber loss. The priority is the size of the mean's error."""
        targets = step.r_t[:, None] + step.discount_t[:, None] * _over_actions(step.policy_t, outputs_t)
        return ItemLosses(jax.vmap(self._loss)(_over_actions(step.taken_tm1, outputs_tm1), targets), jnp.abs(errors))


def make_head(config: DQNConfig) -> Head:
    """The head that `value_head` names."""
    if config.value_head == "categorical":
        return CategoricalHead(config)
    if config.value_head == "quantile":
        return QuantileHead(config)
    return MeanHead(config)


def _over_actions(weights: jax.Array, outputs: jax.Array) -> jax.Array:
    """The outputs, `[batch, actions, atoms]`, averaged with these weights, `[batch, actions]`."""
    return jnp.sum(weights[..., None] * outputs, axis=1)


def _return_bounds(config: DQNConfig) -> tuple[float, float]:
    """Those given, or else the return from a normalised reward of ±1 in every transition, within 10 to 100."""
    if config.return_bounds:
        return config.return_bounds
    bound = _PUBLISHED_BOUND
    if config.reward_normaliser():
        bound = max(bound, 1 / max(1 - config.discount**config.n_step, 1 / _WIDEST_BOUND))
    return -bound, bound
