"""Q-learning (Mnih et al., 2015) and double Q-learning (van Hasselt et al., 2016)."""

import chex
import jax
import jax.numpy as jnp

__all__ = ["td_error"]


def td_error(
    q_tm1: jax.Array, a_tm1: jax.Array, r_t: jax.Array, discount_t: jax.Array, q_t: jax.Array, q_t_selector: jax.Array
) -> jax.Array:
    """One transition's error. `q_t_selector` picks the next action and `q_t` values it."""
    chex.assert_rank([q_tm1, a_tm1, r_t, discount_t, q_t, q_t_selector], [1, 0, 0, 0, 1, 1])
    target = r_t + discount_t * q_t[jnp.argmax(q_t_selector)]
    # A product rather than an index, whose gradient would be a slow scatter.
    return jax.lax.stop_gradient(target) - jnp.sum(q_tm1 * jax.nn.one_hot(a_tm1, len(q_tm1)))
