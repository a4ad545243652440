"""The penalties of conservative Q-learning (Kumar et al., 2020), which keep the values of unseen actions low."""

import chex
import jax
import jax.numpy as jnp


def discrete_penalty(q: jax.Array, action: jax.Array) -> jax.Array:
    """The soft maximum of one state's action values, `[actions]`, less the value of the recorded action."""
    chex.assert_rank([q, action], [1, 0])
    return jax.nn.logsumexp(q) - q[action]


def sampled_penalty(q_sampled: jax.Array, log_density: jax.Array, q_recorded: jax.Array) -> jax.Array:
    """The same for one state with continuous actions, whose soft maximum is estimated by importance sampling.

    Args:
        q_sampled: The values of some sampled actions, `[samples]`.
        log_density: The log-density with which each was drawn, `[samples]`.
        q_recorded: The value of the recorded action.
    """
    chex.assert_equal_shape([q_sampled, log_density])
    chex.assert_rank([q_sampled, q_recorded], [1, 0])
    return jax.nn.logsumexp(q_sampled - log_density) - jnp.log(len(q_sampled)) - q_recorded
