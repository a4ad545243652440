"""Returns along one padded trajectory."""

import chex
import jax
import jax.numpy as jnp


def n_step_returns(r_t: jax.Array, discount_t: jax.Array, v_t: jax.Array, mask: jax.Array, n: int) -> jax.Array:
    """From each step, n rewards and then a value; fewer where the real steps end. `v_t` is the value after a step."""
    chex.assert_equal_shape([r_t, discount_t, v_t, mask])
    goes_on = jnp.append(mask[1:], False)
    returns = r_t + discount_t * v_t
    for _ in range(min(n, len(mask)) - 1):
        returns = r_t + discount_t * jnp.where(goes_on, jnp.roll(returns, -1), v_t)
    return returns


def masked_mean(values: jax.Array, mask: jax.Array, axis: int | None = None) -> jax.Array:
    return jnp.where(mask, values, 0).sum(axis) / jnp.maximum(1, mask.sum(axis))
