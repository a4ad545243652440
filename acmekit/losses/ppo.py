"""PPO's advantages and its clipped objective."""

import chex
import jax
import jax.numpy as jnp


def advantages(
    v_tm1: jax.Array, v_t: jax.Array, r_t: jax.Array, discount_t: jax.Array, goes_on: jax.Array, lambda_: float
) -> jax.Array:
    """Generalised advantage estimates (Schulman et al., 2016) along steps that may span several episodes.

    Args:
        v_tm1: The value before each step, `[time]`.
        v_t: The value of the observation that each step led to, `[time]`. At a time limit that is the final one.
        r_t: Rewards, `[time]`.
        discount_t: Discounts, which are 0 only on termination, `[time]`.
        goes_on: Whether the next step belongs to the same episode, `[time]`.
        lambda_: The weight of later steps' errors.

    Returns:
        The advantage of each step, `[time]`.
    """
    chex.assert_equal_shape([v_tm1, v_t, r_t, discount_t, goes_on])
    errors = r_t + discount_t * v_t - v_tm1
    decays = jnp.where(goes_on, lambda_ * discount_t, 0.0)

    def backwards(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        error, decay = step
        advantage = error + decay * later
        return advantage, advantage

    _, estimates = jax.lax.scan(backwards, jnp.zeros_like(errors[0]), (errors, decays), reverse=True)
    return estimates


def clipped_losses(ratio: jax.Array, advantage: jax.Array, clip_range: float) -> jax.Array:
    """Minus the clipped surrogate objective of each step (Schulman et al., 2017).

    Args:
        ratio: The action's probability now, over that with which it was taken.
        advantage: Its advantage, of the same shape.
        clip_range: How far from 1 a ratio can go and still gain.
    """
    chex.assert_equal_shape([ratio, advantage])
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip_range, 1 + clip_range) * advantage)
