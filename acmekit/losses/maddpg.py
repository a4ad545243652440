"""The pieces of MADDPG (Lowe et al., 2017) that do not depend on a network."""

import jax
import jax.numpy as jnp

__all__ = ["gumbel_softmax", "with_own_action"]


def gumbel_softmax(key: jax.Array, logits: jax.Array, temperature: float = 1.0) -> jax.Array:
    """A one-hot sample, as replay holds them, with the gradient of the soft one (Jang et al., 2017)."""
    scores = logits + jax.random.gumbel(key, logits.shape)
    soft = jax.nn.softmax(scores / temperature)
    return jax.nn.one_hot(jnp.argmax(scores, -1), logits.shape[-1]) + (soft - jax.lax.stop_gradient(soft))


def with_own_action(replayed: jax.Array, fresh: jax.Array, index: jax.Array) -> jax.Array:
    """Of `[..., agent, action]` arrays, the fresh action of one agent and the replayed ones of the others."""
    return jnp.where((jnp.arange(replayed.shape[-2]) == index)[:, None], fresh, replayed)
