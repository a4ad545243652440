"""Epsilon-greedy exploration."""

from typing import Any

import jax
import jax.numpy as jnp

from acmekit.actors.policy import PolicyInput
from acmekit.networks import mask_logits


def exploration_rate(config: Any, inputs: PolicyInput) -> jax.Array:
    """Each environment's epsilon: a linear decay, to a common end or to Ape-X's ladder (Horgan et al., 2018)."""
    end = jnp.full(inputs.rank.shape, config.epsilon_end)
    if config.epsilon_per_actor:
        end = config.epsilon_base ** (1 + config.epsilon_alpha * inputs.rank)
    left = jnp.maximum(0.0, 1 - inputs.actor_steps / config.epsilon_decay_steps) if config.epsilon_decay_steps else 0.0
    return end + left * (config.epsilon_start - end)


def epsilon_greedy(key: jax.Array, q_values: jax.Array, epsilon: Any, legal: jax.Array | None = None) -> jax.Array:
    """The best legal action of each row or, with probability epsilon, a legal one at random."""
    noise = jax.random.uniform(key, (len(q_values), 1 + q_values.shape[1]))
    scores = jnp.where((noise[:, 0] < epsilon)[:, None], noise[:, 1:], q_values)
    return jnp.argmax(mask_logits(scores, legal), axis=-1).astype(jnp.int32)
