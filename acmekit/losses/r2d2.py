"""R2D2 (Kapturowski et al., 2019), with the value rescaling of Pohlen et al. (2018)."""

import chex
import jax
import jax.numpy as jnp

from acmekit.losses.returns import masked_mean, n_step_returns

__all__ = ["priority", "rescale", "td_errors", "unrescale"]


def rescale(x: jax.Array, epsilon: float = 1e-3) -> jax.Array:
    """sign(x)(√(|x| + 1) − 1) + εx. This form and the inverse's subtract nothing, so they stay exact near zero."""
    return x / (jnp.sqrt(jnp.abs(x) + 1) + 1) + epsilon * x


def unrescale(y: jax.Array, epsilon: float = 1e-3) -> jax.Array:
    # With u = √(|x| + 1) − 1, |x| = u(u + 2) and εu² + (1 + 2ε)u = |y|.
    slope = 1 + 2 * epsilon
    u = 2 * jnp.abs(y) / (slope + jnp.sqrt(slope**2 + 4 * epsilon * jnp.abs(y)))
    return jnp.sign(y) * u * (u + 2)


def td_errors(
    q_tm1: jax.Array,
    a_tm1: jax.Array,
    r_t: jax.Array,
    discount_t: jax.Array,
    q_t: jax.Array,
    q_t_selector: jax.Array,
    mask: jax.Array,
    n: int,
    epsilon: float = 1e-3,
) -> jax.Array:
    """One trajectory's n-step double Q errors, in rescaled values. They are 0 on padding."""
    chex.assert_rank([q_tm1, a_tm1, r_t, discount_t, q_t, q_t_selector, mask], [2, 1, 1, 1, 2, 2, 1])
    v_t = unrescale(jnp.take_along_axis(q_t, jnp.argmax(q_t_selector, -1)[:, None], -1)[:, 0], epsilon)
    targets = jax.lax.stop_gradient(rescale(n_step_returns(r_t, discount_t, v_t, mask, n), epsilon))
    return jnp.where(mask, targets - jnp.sum(q_tm1 * jax.nn.one_hot(a_tm1, q_tm1.shape[-1]), -1), 0.0)


def priority(errors: jax.Array, mask: jax.Array, max_weight: float) -> jax.Array:
    sizes = jnp.where(mask, jnp.abs(errors), 0.0)
    return max_weight * sizes.max() + (1 - max_weight) * masked_mean(sizes, mask)
