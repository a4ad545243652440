"""R2D2's network."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from acmekit.networks.base import as_network
from acmekit.networks.recurrent import SequenceNetworks, StepInputs, lstm, lstm_memory, over_time, with_history
from acmekit.networks.torsos import encode, mlp, q_head
from acmekit.specs import EnvironmentSpec
from acmekit.types import Nest


def make_r2d2_networks(
    spec: EnvironmentSpec,
    hidden_sizes: Sequence[int] = (64,),
    lstm_size: int = 64,
    dueling: bool = True,
    cnn: str = "nature",
    *,
    normalise: bool = True,
) -> SequenceNetworks:
    """R2D2's default network, whose outputs are the rescaled action values.

    Args:
        spec: The environment's spec.
        hidden_sizes: The widths of the hidden layers before the LSTM.
        lstm_size: The units of the LSTM, and of the hidden layer after it.
        dueling: Whether action values are a state value plus advantages.
        cnn: The torso for images. See `encode`.
        normalise: Whether observations are normalised.
    """

    def torso(observation: Nest) -> jax.Array:
        return mlp(encode(spec.observations, observation, cnn, normalise), hidden_sizes, layer_norm=True)

    def unroll(inputs: StepInputs, memory: jax.Array) -> tuple[jax.Array, jax.Array]:
        features = over_time(torso, inputs.observation)
        lstm_outputs, memory = lstm(with_history(spec.actions, features, inputs), memory, inputs.active)
        features = mlp(jnp.concatenate([lstm_outputs, features], axis=-1), [lstm_size], layer_norm=True)
        return q_head(features, spec.actions.num_values, dueling), memory

    return SequenceNetworks(as_network(unroll), lstm_memory(lstm_size))
