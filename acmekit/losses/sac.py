"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018). Values are `[critics, batch]`."""

import chex
import jax

__all__ = ["policy_loss", "td_errors", "temperature_loss"]


def td_errors(
    q_tm1: jax.Array, r_t: jax.Array, discount_t: jax.Array, q_t: jax.Array, log_prob_t: jax.Array, alpha: jax.Array
) -> jax.Array:
    """Each critic's error against the smaller target critic's soft value, at a fresh action."""
    chex.assert_equal_shape([q_tm1[0], r_t, discount_t, q_t[0], log_prob_t])
    return jax.lax.stop_gradient(r_t + discount_t * (q_t.min(0) - alpha * log_prob_t)) - q_tm1


def policy_loss(q: jax.Array, log_prob: jax.Array, alpha: jax.Array) -> jax.Array:
    chex.assert_equal_shape([q[0], log_prob])
    return (jax.lax.stop_gradient(alpha) * log_prob - q.min(0)).mean()


def temperature_loss(log_alpha: jax.Array, log_prob: jax.Array, target_entropy: float) -> jax.Array:
    """Raises the temperature while the entropy is below its target."""
    return log_alpha * jax.lax.stop_gradient(-log_prob.mean() - target_entropy)
