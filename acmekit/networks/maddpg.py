"""MADDPG's networks. Each is written for one agent; the learner and the actor map it over that agent's group."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from acmekit import specs
from acmekit.networks.base import Network, action_mask, as_network, mask_logits
from acmekit.networks.recurrent import lstm, lstm_memory, over_time
from acmekit.networks.torsos import encode, head, mlp
from acmekit.types import Nest


@dataclasses.dataclass(frozen=True)
class MADDPGNetworks:
    """Networks by group. Arrays are `[time, batch, ...]`, and `context` holds the agent's index and the fingerprint."""

    policies: Mapping[str, Network]
    """`(observation, context, active, memory) -> (outputs, memory)`: logits, or a Box's actions before the tanh."""
    critics: Mapping[str, Network]
    """`(view, actions, context, active) -> values`. `critic_view` says what the view is; `actions` are flat."""
    initial_memory: Nest = ()
    """One agent's memory at an episode's start."""

    def __post_init__(self) -> None:
        for name in ("policies", "critics"):
            object.__setattr__(self, name, {group: as_network(each) for group, each in getattr(self, name).items()})


def action_size(spec: specs.Array) -> int:
    """The length of one agent's action as critics see it: one-hot, or flat and within ±1."""
    return getattr(spec, "num_values", math.prod(spec.shape))


def critic_view(joint: Nest, own: Nest, kind: str) -> Nest:
    """What a critic is given, of a joint observation or its spec."""
    if kind == "independent":
        return own
    return {"state": joint["state"]} if kind == "state" else joint["agents"]


def contexts(size: int, fingerprint: jax.Array, shared: bool) -> jax.Array:
    """`[time, batch, agent, ...]`. Agents that share weights are told apart by their index."""
    identity = jnp.eye(size) if shared else jnp.zeros((size, 0))
    leading = (*fingerprint.shape[:-1], size)
    parts = [jnp.broadcast_to(each, (*leading, each.shape[-1])) for each in (identity, fingerprint[..., None, :])]
    return jnp.concatenate(parts, axis=-1)


def group_outputs(
    policy: Network,
    params: Nest,
    shared: bool,
    observation: Nest,
    fingerprint: jax.Array,
    active: jax.Array,
    memory: Nest,
) -> tuple[jax.Array, jax.Array, Nest]:
    """Runs each agent of a group on its own observation. Returns the outputs, the same masked, and the memory."""
    context = contexts(active.shape[2], fingerprint, shared)
    each = jax.vmap(policy.apply, in_axes=(None if shared else 0, 2, 2, 2, 1), out_axes=(2, 1))
    outputs, memory = each(params, observation, context, active, memory)
    return outputs, mask_logits(outputs, action_mask(observation)), memory


def make_maddpg_networks(
    spec: specs.EnvironmentSpec,
    hidden_sizes: Sequence[int] = (64, 64),
    lstm_size: int | None = None,
    critic: str = "joint",
    policy_activation: str = "relu",
) -> MADDPGNetworks:
    """`critic` is "joint", "state" or "independent"."""
    groups = specs.groups(spec)

    def recall(features: jax.Array, active: jax.Array, memory: Nest) -> tuple[jax.Array, Nest]:
        if not lstm_size:
            return features, memory
        recalled, memory = lstm(mlp(features, [lstm_size], layer_norm=True), memory, active)
        return jnp.concatenate([features, recalled], axis=-1), memory

    def encode_view(group: specs.Group, view: Nest) -> jax.Array:
        if critic != "joint":
            return encode(critic_view(spec.observations, group.observation, critic), view)
        # Like agents share their CNN.
        each = [over_time(lambda seen, of=of: encode(of.observation, seen), view[name]) for name, of in groups.items()]
        return jnp.concatenate([features.reshape(len(features), -1) for features in each], axis=-1)

    def make_policy(group: specs.Group) -> Any:
        def policy(observation: Nest, context: jax.Array, active: jax.Array, memory: Nest) -> tuple[jax.Array, Nest]:
            features, memory = recall(
                over_time(lambda seen: encode(group.observation, seen), observation), active, memory
            )
            features = mlp(jnp.concatenate([features, context], axis=-1), hidden_sizes, activation=policy_activation)
            return head(features, action_size(group.action), "action"), memory

        return policy

    def make_critic(group: specs.Group) -> Any:
        def value(view: Nest, actions: jax.Array, context: jax.Array, active: jax.Array) -> jax.Array:
            memory = jnp.zeros((active.shape[1], 2 * (lstm_size or 0)))
            features, _ = recall(over_time(lambda seen: encode_view(group, seen), view), active, memory)
            features = mlp(jnp.concatenate([features, actions, context], axis=-1), hidden_sizes)
            return head(features, 1, "value")[..., 0]

        return value

    return MADDPGNetworks(
        {name: make_policy(group) for name, group in groups.items()},
        {name: make_critic(group) for name, group in groups.items()},
        lstm_memory(lstm_size) if lstm_size else (),
    )
