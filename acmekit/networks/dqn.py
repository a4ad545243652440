"""DQN's network."""

import dataclasses
from collections.abc import Sequence

import jax

from acmekit.networks.base import Network, Networks, as_network
from acmekit.networks.torsos import encode, mlp, q_head
from acmekit.specs import EnvironmentSpec
from acmekit.types import Nest


@dataclasses.dataclass(frozen=True)
class DQNNetworks(Networks):
    """DQN's one network."""

    q: Network
    """Observations to action values, `[batch, actions]`."""


def make_dqn_networks(
    spec: EnvironmentSpec, hidden_sizes: Sequence[int] = (64, 64), dueling: bool = True, layer_norm: bool = False
) -> DQNNetworks:
    """DQN's default network: the encoded observation, hidden layers, and action values.

    Args:
        spec: The environment's spec.
        hidden_sizes: The widths of the hidden layers.
        dueling: Whether action values are a state value plus advantages.
        layer_norm: Whether the hidden layers are normalised.
    """

    def q(observation: Nest) -> jax.Array:
        features = mlp(encode(spec.observations, observation), hidden_sizes, layer_norm)
        return q_head(features, spec.actions.num_values, dueling)

    return DQNNetworks(as_network(q))
