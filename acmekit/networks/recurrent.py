"""Networks over time. Their inputs and outputs are `[time, batch, ...]`; an actor calls them with one time step."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from acmekit import specs
from acmekit.networks.base import Network, Networks
from acmekit.networks.distributions import from_bounds
from acmekit.networks.torsos import encode
from acmekit.types import Nest, where_rows


class StepInputs(NamedTuple):
    """What a network over time is given, apart from its memory. Every leaf is `[time, batch, ...]`."""

    observation: Nest
    previous_action: jax.Array
    """At an episode's start, −1 for a choice and 0 for a Box."""
    previous_reward: jax.Array
    active: jax.Array
    """False on padding, over which the memory must stay as it is."""

    def without_history(self) -> "StepInputs":
        """What a feed-forward network is given. Replay does not hold the step before its sequences."""
        action = jnp.zeros_like(self.previous_action)
        reward = jnp.zeros_like(self.previous_reward)
        return self._replace(previous_action=action, previous_reward=reward)


@dataclasses.dataclass(frozen=True)
class SequenceNetworks(Networks):
    """A network that is unrolled over time, and the memory that it starts from."""

    unroll: Network
    """`(StepInputs, memory) -> (outputs, memory)`"""
    initial_memory: Nest = ()
    """One environment's memory at an episode's start. A feed-forward network has none."""
    takes_first: bool = False
    """Whether `unroll` has a third argument, `first=None`: `[time, batch]` flags at which its memory starts afresh.

    Without it, sequences that span episodes are run one step at a time, which is slower.
    """

    @property
    def is_recurrent(self) -> bool:
        return bool(jax.tree.leaves(self.initial_memory))

    def train_across_episodes(
        self, params: Nest, key: jax.Array, inputs: StepInputs, memory: Nest, first: jax.Array
    ) -> tuple[Nest, Nest]:
        """The outputs, and the weights as `Network.train` gives them, with the initial memory wherever `first`."""
        if self.takes_first or not self.is_recurrent:
            flags = (first,) if self.takes_first else ()
            (outputs, _), params = self.unroll.train(params, key, inputs, memory, *flags)
            return outputs, params

        def step(carry: tuple[Nest, Nest], time_step: tuple[jax.Array, StepInputs, jax.Array]) -> tuple[Nest, Nest]:
            params, memory = carry
            step_key, step_inputs, is_first = time_step
            memory = jax.tree.map(lambda new, old: where_rows(is_first, new, old), self.initial_memory, memory)
            sequence_of_one = jax.tree.map(lambda leaf: leaf[None], step_inputs)
            (outputs, memory), params = self.unroll.train(params, step_key, sequence_of_one, memory)
            return (params, memory), jax.tree.map(lambda leaf: leaf[0], outputs)

        keys = jax.random.split(key, len(first))
        (params, _), outputs = jax.lax.scan(step, (params, memory), (keys, inputs, first))
        return outputs, params

    def example(self, spec: specs.EnvironmentSpec) -> tuple[StepInputs, Nest]:
        """Arguments for one time step and a batch of two."""
        inputs = specs.zeros(StepInputs(spec.observations, spec.actions, spec.rewards, specs.Array((), bool)), 1, 2)
        return inputs, specs.zeros(self.initial_memory, 2)


def no_action(spec: specs.Array) -> np.ndarray:
    """The previous action at an episode's start: −1 for a choice and 0 for a Box."""
    return np.full(spec.shape, 0 if specs.action_kind(spec) == "Box" else -1, spec.dtype)


def over_time(function: Callable[..., Nest], *arguments: Nest) -> Nest:
    """Applies a function of `[batch, ...]` arrays to `[time, batch, ...]` ones."""
    if jax.local_device_count() == 1:
        return _over_two_axes(function, arguments)
    # The learner shards the batch over the devices, which only the first of two merged axes survives.
    return _swapped(_over_two_axes(function, _swapped(arguments)))


def _over_two_axes(function: Callable[..., Nest], arguments: Nest) -> Nest:
    leading = jax.tree.leaves(arguments)[0].shape[:2]
    outputs = function(*jax.tree.map(lambda leaf: leaf.reshape(leading[0] * leading[1], *leaf.shape[2:]), arguments))
    return jax.tree.map(lambda leaf: leaf.reshape(*leading, *leaf.shape[1:]), outputs)


def _swapped(tree: Nest) -> Nest:
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), tree)


def with_history(spec: specs.Array, features: jax.Array, inputs: StepInputs) -> jax.Array:
    """The features, with the previous action and the previous reward on a log scale."""
    is_box = specs.action_kind(spec) == "Box"
    action = over_time(functools.partial(from_bounds if is_box else encode, spec), inputs.previous_action)
    reward = jnp.sign(inputs.previous_reward) * jnp.log1p(jnp.abs(inputs.previous_reward))
    return jnp.concatenate([features, action, reward[..., None]], axis=-1)


def lstm_memory(size: int) -> np.ndarray:
    """An LSTM's memory at an episode's start: its output and its cell, `[2 × size]`."""
    # One array for both, since each column of an item has its cost in Reverb.
    return np.zeros(2 * size, np.float32)


def lstm(
    features: jax.Array, memory: jax.Array, active: jax.Array, first: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """An LSTM (Hochreiter and Schmidhuber, 1997) whose input layer runs once for all time steps.

    Args:
        features: The inputs, `[time, batch, features]`.
        memory: The output and the cell before the first step, `[batch, 2 × size]`.
        active: False on the steps that leave the memory as it is, `[time, batch]`.
        first: True on the steps before which the memory is cleared, `[time, batch]`.

    Returns:
        The outputs, `[time, batch, size]`, and the memory after the last step.
    """
    size = memory.shape[-1] // 2
    weights = hk.get_parameter("lstm", (size, 4 * size), init=hk.initializers.VarianceScaling())

    def step(
        memory: jax.Array, time_step: tuple[jax.Array, jax.Array, jax.Array | None]
    ) -> tuple[jax.Array, jax.Array]:
        from_input, is_active, is_first = time_step
        if is_first is not None:
            memory = where_rows(is_first, 0.0, memory)
        hidden, cell = jnp.split(memory, 2, axis=-1)
        # Saved weights depend on this order.
        input_gate, cell_candidate, forget_gate, output_gate = jnp.split(from_input + hidden @ weights, 4, axis=-1)
        cell = _sigmoid(forget_gate + 1) * cell + _sigmoid(input_gate) * jnp.tanh(cell_candidate)
        hidden = _sigmoid(output_gate) * jnp.tanh(cell)
        return jnp.where(is_active[:, None], jnp.concatenate([hidden, cell], axis=-1), memory), hidden

    from_inputs = hk.Linear(4 * size, name="lstm_input")(features)
    memory, outputs = jax.lax.scan(step, memory, (from_inputs, active, first))
    return outputs, memory


def _sigmoid(x: jax.Array) -> jax.Array:
    return 0.5 * jnp.tanh(0.5 * x) + 0.5
