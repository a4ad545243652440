"""DQN's network."""

import dataclasses
from collections.abc import Sequence

import jax

from acmekit.errors import UsageError
from acmekit.networks.base import Network, Networks, as_network
from acmekit.networks.torsos import encode, mlp, q_head
from acmekit.specs import EnvironmentSpec
from acmekit.types import Nest


@dataclasses.dataclass(frozen=True)
class DQNNetworks(Networks):
    """DQN's one network."""

    q: Network
    """Observations to action values, `[batch, actions]`, or to logits or quantiles, `[batch, actions, atoms]`."""


def q_network(networks: DQNNetworks | Network) -> Network:
    """The Q-network of what a network factory returned, which is any object that has it as `q`, or itself."""
    q = getattr(networks, "q", networks)
    if not (callable(q) or hasattr(q, "apply")):
        raise UsageError(f"the networks are {networks!r:.80}, with no Q-network.\nReturn DQNNetworks(q).")
    return as_network(q)


def make_dqn_networks(
    spec: EnvironmentSpec,
    hidden_sizes: Sequence[int] = (64, 64),
    dueling: bool = True,
    layer_norm: bool = False,
    *,
    cnn: str = "nature",
    normalise: bool = True,
    per_action: int | None = None,
    noise_scale: float = 0.0,
    streams: bool = False,
) -> DQNNetworks:
    """DQN's default network: the encoded observation, hidden layers, and action values.

    Args:
        spec: The environment's spec.
        hidden_sizes: The widths of the hidden layers.
        dueling: Whether action values are a state value plus advantages.
        layer_norm: Whether the hidden layers are normalised.
        cnn: The torso for images. See `encode`.
        normalise: Whether observations are normalised.
        per_action: The number of atoms or quantiles, if each action has a distribution over returns.
        noise_scale: Above 0, the linear layers are noisy ones with this initial scale.
        streams: With `dueling`, whether the value and the advantages each have their own last hidden layer.
    """
    num_actions = spec.actions.num_values

    def stream(features: jax.Array, sizes: Sequence[int], num_outputs: int, is_dueling: bool = False) -> jax.Array:
        features = mlp(features, sizes, layer_norm, noise_scale=noise_scale)
        return q_head(features, num_outputs, is_dueling, per_action=per_action, noise_scale=noise_scale)

    def q(observation: Nest) -> jax.Array:
        features = encode(spec.observations, observation, cnn, normalise)
        if not (dueling and streams):
            return stream(features, hidden_sizes, num_actions, dueling)
        features = mlp(features, hidden_sizes[:-1], layer_norm, noise_scale=noise_scale)
        value = stream(features, hidden_sizes[-1:], 1)
        advantages = stream(features, hidden_sizes[-1:], num_actions)
        return value + advantages - advantages.mean(1, keepdims=True)

    return DQNNetworks(as_network(q))
