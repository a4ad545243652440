"""V-trace (Espeholt et al., 2018, section 4)."""

import chex
import jax
import jax.numpy as jnp

__all__ = ["vtrace"]


def vtrace(
    v_tm1: jax.Array,
    v_t: jax.Array,
    r_t: jax.Array,
    discount_t: jax.Array,
    rho_tm1: jax.Array,
    mask: jax.Array,
    lambda_: float = 1.0,
    max_rho: float = 1.0,
) -> tuple[jax.Array, jax.Array]:
    """One trajectory's V-trace value errors and policy advantages (Espeholt et al., 2018, section 4).

    Args:
        v_tm1: The value before each step, `[time]`.
        v_t: The value after each step, `[time]`.
        r_t: Rewards, `[time]`.
        discount_t: Discounts, `[time]`.
        rho_tm1: The learner's probability of each action over the actor's, `[time]`.
        mask: True on real steps and false on padding, `[time]`.
        lambda_: Shortens the traces, as λ does in TD(λ).
        max_rho: The limit on the importance ratio ρ. That on the trace coefficient c is always 1.

    Returns:
        The errors and the advantages, each `[time]` and 0 on padding. Only the errors' `v_tm1` has a gradient.
    """
    chex.assert_equal_shape([v_tm1, v_t, r_t, discount_t, rho_tm1, mask])
    rho = jnp.minimum(max_rho, rho_tm1)
    c = lambda_ * jnp.minimum(1.0, rho_tm1)
    deltas = jnp.where(mask, rho * (r_t + discount_t * v_t - v_tm1), 0.0)

    def earlier(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        delta, decay = step
        return delta + decay * later, later

    carried = jnp.where(mask, discount_t * c, 0.0)
    _, next_errors = jax.lax.scan(earlier, jnp.zeros(()), (deltas, carried), reverse=True)
    targets = jax.lax.stop_gradient(v_tm1 + deltas + carried * next_errors)
    advantages = rho * (r_t + discount_t * (v_t + lambda_ * next_errors) - v_tm1)
    return jnp.where(mask, targets - v_tm1, 0.0), jax.lax.stop_gradient(jnp.where(mask, advantages, 0.0))
