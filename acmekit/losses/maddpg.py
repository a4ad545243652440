"""The pieces of MADDPG (Lowe et al., 2017) that do not depend on a network."""

import jax
import jax.numpy as jnp

__all__ = ["gumbel_softmax", "with_own_action"]


def gumbel_softmax(key: jax.Array, logits: jax.Array, temperature: float = 1.0) -> jax.Array:
    """A one-hot sample, as replay holds them, with the gradient of the soft one (Jang et al., 2017).

    Args:
        key: A random key.
        logits: `[..., actions]`.
        temperature: The softness of the gradient. It does not affect the sample.

    Returns:
        One-hot actions, `[..., actions]`.
    """
    scores = logits + jax.random.gumbel(key, logits.shape)
    soft = jax.nn.softmax(scores / temperature)
    return jax.nn.one_hot(jnp.argmax(scores, -1), logits.shape[-1]) + (soft - jax.lax.stop_gradient(soft))


def with_own_action(replayed: jax.Array, fresh: jax.Array, index: jax.Array) -> jax.Array:
    """The joint action that one agent's policy loss values (Lowe et al., 2017): its own fresh, the others' replayed.

    Args:
        replayed: The actions from replay, `[..., agent, action]`.
        fresh: The actions of the current policies, `[..., agent, action]`.
        index: The agent, `[]`.

    Returns:
        `replayed`, with that agent's action taken from `fresh`.
    """
    return jnp.where((jnp.arange(replayed.shape[-2]) == index)[:, None], fresh, replayed)
