"""SAC's networks."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from acmekit.networks.base import Network, Networks, as_network
from acmekit.networks.torsos import encode, head, mlp
from acmekit.specs import EnvironmentSpec
from acmekit.types import Nest


@dataclasses.dataclass(frozen=True)
class SACNetworks(Networks):
    """SAC's policy and critic."""

    policy: Network
    """Observations to the mean and log standard deviation before the tanh, each `[batch, action size]`."""
    critic: Network
    """Observations and flat actions in ±1 to values, `[batch]`. It is initialised twice, for the twins."""


def make_sac_networks(
    spec: EnvironmentSpec, hidden_sizes: Sequence[int] = (256, 256), layer_norm: bool = False
) -> SACNetworks:
    """SAC's default networks, which share no layers.

    Args:
        spec: The environment's spec.
        hidden_sizes: The widths of each network's hidden layers.
        layer_norm: Whether the critic's hidden layers are normalised.
    """

    def policy(observation: Nest) -> tuple[jax.Array, jax.Array]:
        features = mlp(encode(spec.observations, observation), hidden_sizes)
        mean, log_std = jnp.split(head(features, 2 * math.prod(spec.actions.shape), "gaussian"), 2, axis=-1)
        return mean, jnp.clip(log_std, -20.0, 2.0)

    def critic(observation: Nest, action: jax.Array) -> jax.Array:
        features = jnp.concatenate([encode(spec.observations, observation), action], axis=-1)
        return head(mlp(features, hidden_sizes, layer_norm), 1, "value")[:, 0]

    return SACNetworks(as_network(policy), as_network(critic))
