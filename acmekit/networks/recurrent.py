"""Networks over time. Their inputs and outputs are `[time, batch, ...]`; an actor calls them with one time step."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from acmekit import specs
from acmekit.networks.base import Network, Networks
from acmekit.networks.distributions import from_bounds
from acmekit.networks.torsos import encode
from acmekit.types import Nest


class StepInputs(NamedTuple):
    observation: Nest
    previous_action: jax.Array
    """At an episode's start, −1 for a choice and 0 for a Box."""
    previous_reward: jax.Array
    active: jax.Array
    """False on padding, over which the memory must stay as it is."""

    def without_history(self) -> "StepInputs":
        """What a feed-forward network is given. Replay does not hold the step before its sequences."""
        action, reward = jnp.zeros_like(self.previous_action), jnp.zeros_like(self.previous_reward)
        return self._replace(previous_action=action, previous_reward=reward)


@dataclasses.dataclass(frozen=True)
class SequenceNetworks(Networks):
    unroll: Network
    """`(StepInputs, memory) -> (outputs, memory)`"""
    initial_memory: Nest = ()
    """One environment's memory at an episode's start. A feed-forward network has none."""

    @property
    def is_recurrent(self) -> bool:
        return bool(jax.tree.leaves(self.initial_memory))

    def example(self, spec: specs.EnvironmentSpec) -> tuple[StepInputs, Nest]:
        """Arguments for one time step and a batch of two."""
        inputs = specs.zeros(StepInputs(spec.observations, spec.actions, spec.rewards, specs.Array((), bool)), 1, 2)
        return inputs, specs.zeros(self.initial_memory, 2)


def no_action(spec: specs.Array) -> np.ndarray:
    return np.full(spec.shape, 0 if specs.action_kind(spec) == "Box" else -1, spec.dtype)


def over_time(function: Callable[..., Any], *arguments: Nest) -> Any:
    """Applies a function of `[batch, ...]` arrays to `[time, batch, ...]` ones."""
    leading = jax.tree.leaves(arguments)[0].shape[:2]
    outputs = function(*jax.tree.map(lambda leaf: leaf.reshape(leading[0] * leading[1], *leaf.shape[2:]), arguments))
    return jax.tree.map(lambda leaf: leaf.reshape(*leading, *leaf.shape[1:]), outputs)


def with_history(spec: specs.Array, features: jax.Array, inputs: StepInputs) -> jax.Array:
    """The features, with the previous action and the previous reward on a log scale."""
    is_box = specs.action_kind(spec) == "Box"
    action = over_time(functools.partial(from_bounds if is_box else encode, spec), inputs.previous_action)
    reward = jnp.sign(inputs.previous_reward) * jnp.log1p(jnp.abs(inputs.previous_reward))
    return jnp.concatenate([features, action, reward[..., None]], axis=-1)


def lstm_memory(size: int) -> np.ndarray:
    """The output and the cell in one array, since each column of an item has its cost in Reverb."""
    return np.zeros(2 * size, np.float32)


def lstm(features: jax.Array, memory: jax.Array, active: jax.Array) -> tuple[jax.Array, jax.Array]:
    """An LSTM whose input layer runs once for all time steps."""
    size = memory.shape[-1] // 2
    weights = hk.get_parameter("lstm", (size, 4 * size), init=hk.initializers.VarianceScaling())

    def step(memory: jax.Array, row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (hidden, cell), (gates, is_active) = jnp.split(memory, 2, axis=-1), row
        admit, candidate, keep, show = jnp.split(gates + hidden @ weights, 4, axis=-1)
        cell = _sigmoid(keep + 1) * cell + _sigmoid(admit) * jnp.tanh(candidate)
        hidden = _sigmoid(show) * jnp.tanh(cell)
        return jnp.where(is_active[:, None], jnp.concatenate([hidden, cell], axis=-1), memory), hidden

    memory, outputs = jax.lax.scan(step, memory, (hk.Linear(4 * size, name="lstm_input")(features), active))
    return outputs, memory


def _sigmoid(x: jax.Array) -> jax.Array:
    return 0.5 * jnp.tanh(0.5 * x) + 0.5
