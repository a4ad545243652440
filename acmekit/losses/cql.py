"""The penalties of conservative Q-learning (Kumar et al., 2020), which keep the values of unseen actions low."""

import chex
import jax
import jax.numpy as jnp

_MIN_VARIANCE = 1e-4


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


def cloning_loss(action: jax.Array, recorded: jax.Array) -> jax.Array:
    """Minus the log-likelihood of recorded actions, up to a constant, under Gaussians whose variances fit them best.

    Its gradient is the squared error's over that variance: strong on one expert's data, and weak on data of many kinds.

    Args:
        action: The policy's actions, `[batch, size]`, which are the Gaussians' means.
        recorded: The data set's, `[batch, size]`.
    """
    chex.assert_equal_shape([action, recorded])
    variance = jnp.mean((action - recorded) ** 2, axis=0)
    return 0.5 * jnp.log(variance + _MIN_VARIANCE).sum()
