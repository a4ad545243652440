"""MADDPG's policy: every agent acts on its own observation alone."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from acmekit import specs
from acmekit.actors.exploration import epsilon_greedy
from acmekit.actors.policy import Policy, PolicyInput, PolicyOutput
from acmekit.networks import action_mask
from acmekit.networks.distributions import to_bounds
from acmekit.networks.maddpg import MADDPGNetworks, group_outputs
from acmekit.types import CORE_STATE, Nest


def make_policy(networks: MADDPGNetworks, config: Any, spec: specs.EnvironmentSpec, evaluation: bool) -> Policy:
    groups, is_recurrent = specs.groups(spec), bool(jax.tree.leaves(networks.initial_memory))
    initial_state = {name: _repeated(networks.initial_memory, group.size) for name, group in groups.items()}

    def step(params: Nest, state: Nest, inputs: PolicyInput, key: jax.Array) -> PolicyOutput:
        left = jnp.maximum(0.0, 1 - inputs.actor_steps / max(1, config.exploration_decay_steps))
        level = config.exploration_end + left * (config.exploration_start - config.exploration_end)
        # Foerster et al. (2017). The step is on a log scale, so that the input stays small in a run of any length.
        marks = jnp.stack([jnp.log1p(inputs.learner_steps) / 10, level])[: 2 * config.fingerprint]
        fingerprint = jnp.broadcast_to(marks, (len(inputs.rank), len(marks)))
        actions, memories = {}, {}
        for (name, group), subkey in zip(groups.items(), jax.random.split(key, len(groups)), strict=True):
            observation = inputs.observation["agents"][name]
            present = inputs.observation["presence"][:, group.slots] != specs.ABSENT
            seen, marked, active = jax.tree.map(lambda leaf: leaf[None], (observation, fingerprint, present))
            policy, weights = networks.policies[name], params["policies"][name]
            outputs, logits, memories[name] = group_outputs(
                policy, weights, config.share_weights, seen, marked, active, state[name]
            )
            if group.is_discrete:
                best = jnp.argmax(logits[0], axis=-1).astype(jnp.int32)
                actions[name] = best if evaluation else _explore(subkey, logits[0], level, action_mask(observation))
            else:
                noise = 0.0 if evaluation else level * jax.random.normal(subkey, outputs.shape[1:])
                actions[name] = to_bounds(group.action, jnp.tanh(outputs[0]) + noise)
        extras = {CORE_STATE: state} if is_recurrent else {}
        return PolicyOutput(
            actions, memories, extras | ({"fingerprint": fingerprint} if config.fingerprint else {}) or ()
        )

    example: dict[str, Nest] = {CORE_STATE: initial_state} if is_recurrent else {}
    example |= {"fingerprint": np.zeros(2, np.float32)} if config.fingerprint else {}
    return Policy(step, initial_state, jax.tree.map(lambda leaf: specs.Array(leaf.shape, leaf.dtype), example) or ())


def _repeated(nest: Nest, count: int) -> Nest:
    return jax.tree.map(lambda leaf: np.stack([leaf] * count), nest)


def _explore(key: jax.Array, logits: jax.Array, epsilon: jax.Array, legal: Any) -> jax.Array:
    """A sample of the policy or, with probability epsilon, any legal action."""
    sample_key, epsilon_key = jax.random.split(key)
    scores = (logits + jax.random.gumbel(sample_key, logits.shape)).reshape(-1, logits.shape[-1])
    legal = None if legal is None else legal.reshape(scores.shape)
    return epsilon_greedy(epsilon_key, scores, epsilon, legal).reshape(logits.shape[:-1])
