"""SAC's networks."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from acmekit.networks.base import Network, Networks, as_network
from acmekit.networks.torsos import encode, head, mlp, renormalised_mlp, residual_mlp
from acmekit.specs import EnvironmentSpec
from acmekit.types import Nest


@dataclasses.dataclass(frozen=True)
class SACNetworks(Networks):
    """SAC's policy and critic."""

    policy: Network
    """Observations to the mean and log standard deviation before the tanh, each `[batch, action size]`."""
    critic: Network
    """Observations and flat actions in ±1 to values, `[batch]` or `[batch, quantiles]`. Each twin has its weights."""


def make_sac_networks(
    spec: EnvironmentSpec,
    hidden_sizes: Sequence[int] = (256, 256),
    layer_norm: bool = False,
    *,
    cnn: str = "nature",
    normalise: bool = True,
    critic_sizes: Sequence[int] | None = None,
    layers: str = "plain",
    dropout_rate: float = 0.0,
    quantiles: int | None = None,
) -> SACNetworks:
    """SAC's default networks, which share no layers.

    Args:
        spec: The environment's spec.
        hidden_sizes: The widths of each network's hidden layers.
        layer_norm: Whether the critic's plain hidden layers are normalised.
        cnn: The torso for images. See `encode`.
        normalise: Whether observations are normalised.
        critic_sizes: The critic's own widths, in place of `hidden_sizes`.
        layers: "plain", CrossQ's "batch_renorm", or SimBa's "residual", with one block for each of the equal widths.
        dropout_rate: The dropout in the critic's plain hidden layers.
        quantiles: The number of quantiles of the return that the critic gives, in place of its mean.
    """

    def hidden(features: jax.Array, sizes: Sequence[int], is_training: bool, **plain_options: Any) -> jax.Array:
        if layers == "batch_renorm":
            return renormalised_mlp(features, sizes, is_training)
        if layers == "residual":
            return residual_mlp(features, width=sizes[0], blocks=len(sizes))
        return mlp(features, sizes, **plain_options)

    def policy(observation: Nest, is_training: bool) -> tuple[jax.Array, jax.Array]:
        features = hidden(encode(spec.observations, observation, cnn, normalise), hidden_sizes, is_training)
        mean, log_std = jnp.split(head(features, 2 * math.prod(spec.actions.shape), "gaussian"), 2, axis=-1)
        return mean, jnp.clip(log_std, -20.0, 2.0)

    def critic(observation: Nest, action: jax.Array, is_training: bool) -> jax.Array:
        features = jnp.concatenate([encode(spec.observations, observation, cnn, normalise), action], axis=-1)
        sizes = critic_sizes or hidden_sizes
        features = hidden(features, sizes, is_training, layer_norm=layer_norm, dropout_rate=dropout_rate)
        return head(features, quantiles, "quantiles") if quantiles else head(features, 1, "value")[:, 0]

    return SACNetworks(as_network(policy), as_network(critic))
