"""Returns along one padded trajectory."""

import chex
import jax
import jax.numpy as jnp


def n_step_returns(r_t: jax.Array, discount_t: jax.Array, v_t: jax.Array, mask: jax.Array, n: int) -> jax.Array:
    """One trajectory's n-step returns (Sutton and Barto, 2018, chapter 7): n rewards and then a value.

    Args:
        r_t: Rewards, `[time]`.
        discount_t: Discounts, `[time]`.
        v_t: The value after each step, `[time]`.
        mask: True on real steps and false on padding, `[time]`.
        n: The most rewards in a return. There are fewer where the real steps end.

    Returns:
        The return from each step, `[time]`.
    """
    chex.assert_equal_shape([r_t, discount_t, v_t, mask])
    goes_on = jnp.append(mask[1:], False)
    returns = r_t + discount_t * v_t
    for _ in range(min(n, len(mask)) - 1):
        returns = r_t + discount_t * jnp.where(goes_on, jnp.roll(returns, -1), v_t)
    return returns


def masked_mean(values: jax.Array, mask: jax.Array, axis: int | None = None) -> jax.Array:
    """The mean of the values where the mask is true.

    Args:
        values: An array of any shape.
        mask: Booleans of the same shape.
        axis: The axis to average over. With None, all of them.

    Returns:
        The mean, which is 0 where the mask is false throughout.
    """
    return jnp.where(mask, values, 0).sum(axis) / jnp.maximum(1, mask.sum(axis))
