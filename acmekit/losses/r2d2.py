"""R2D2 (Kapturowski et al., 2019), with the value rescaling of Pohlen et al. (2018)."""

import chex
import jax
import jax.numpy as jnp

from acmekit.losses.returns import masked_mean, n_step_returns

__all__ = ["priority", "rescale", "td_errors", "unrescale"]


def rescale(x: jax.Array, epsilon: float = 1e-3) -> jax.Array:
    """The value rescaling of Pohlen et al. (2018): sign(x)(√(|x| + 1) − 1) + εx.

    Args:
        x: Values, of any shape.
        epsilon: The linear term ε.

    Returns:
        The rescaled values, of the same shape.
    """
    # This form and the inverse's subtract nothing, so they stay exact near zero.
    return x / (jnp.sqrt(jnp.abs(x) + 1) + 1) + epsilon * x


def unrescale(y: jax.Array, epsilon: float = 1e-3) -> jax.Array:
    """The inverse of `rescale` (Pohlen et al., 2018).

    Args:
        y: Rescaled values, of any shape.
        epsilon: The linear term ε with which they were rescaled.

    Returns:
        The values, of the same shape.
    """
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
    """One trajectory's n-step double Q errors, in rescaled values (Kapturowski et al., 2019).

    Args:
        q_tm1: Rescaled action values before each step, `[time, actions]`.
        a_tm1: The actions taken, `[time]`.
        r_t: Rewards, `[time]`.
        discount_t: Discounts, `[time]`.
        q_t: Rescaled action values after each step, which value the next action, `[time, actions]`.
        q_t_selector: Action values that pick the next action, `[time, actions]`.
        mask: True on real steps and false on padding, `[time]`.
        n: The most rewards in each return.
        epsilon: The linear term of the rescaling.

    Returns:
        The errors, `[time]`, which are 0 on padding. Only `q_tm1` has a gradient.
    """
    chex.assert_rank([q_tm1, a_tm1, r_t, discount_t, q_t, q_t_selector, mask], [2, 1, 1, 1, 2, 2, 1])
    a_t = jnp.argmax(q_t_selector, -1)
    v_t = unrescale(jnp.take_along_axis(q_t, a_t[:, None], -1)[:, 0], epsilon)
    targets = jax.lax.stop_gradient(rescale(n_step_returns(r_t, discount_t, v_t, mask, n), epsilon))
    q_taken = jnp.sum(q_tm1 * jax.nn.one_hot(a_tm1, q_tm1.shape[-1]), -1)
    return jnp.where(mask, targets - q_taken, 0.0)


def priority(errors: jax.Array, mask: jax.Array, max_weight: float) -> jax.Array:
    """A sequence's priority: a mix of its largest and its mean absolute error (Kapturowski et al., 2019).

    Args:
        errors: The sequence's errors, `[time]`.
        mask: True on real steps and false on padding, `[time]`.
        max_weight: The largest error's share, η in the paper.

    Returns:
        The priority, `[]`.
    """
    sizes = jnp.where(mask, jnp.abs(errors), 0.0)
    return max_weight * sizes.max() + (1 - max_weight) * masked_mean(sizes, mask)
