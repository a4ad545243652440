"""R2D2's loss, and the terms that it is made of."""

import functools

import chex
import jax
import jax.numpy as jnp

from acmekit.builders.r2d2.config import R2D2Config
from acmekit.learners import Loss
from acmekit.losses import masked_mean, n_step_returns
from acmekit.losses.priorities import MIN_PRIORITY, annealed_exponent, importance_weights
from acmekit.losses.sequences import replayed_inputs, typical_reward
from acmekit.networks import SequenceNetworks, StepInputs, action_mask, mask_logits
from acmekit.networks.base import sample_or_train
from acmekit.networks.state import new_state
from acmekit.types import Batch, LossOutput, Nest, Parameters


def make_loss(networks: SequenceNetworks, config: R2D2Config) -> Loss:
    """R2D2's loss (Kapturowski et al., 2019): squared n-step double Q errors, with importance weights.

    Args:
        networks: The recurrent Q-network, whose weights are the part "q".
        config: R2D2's settings.

    Returns:
        A loss over sequences, `[batch, time, ...]`, that also gives each sequence a priority.
    """
    burn_in = config.burn_in_length
    batched_td_errors = jax.vmap(
        functools.partial(td_errors, n=config.n_step, epsilon=config.rescaling_epsilon), in_axes=1, out_axes=1
    )
    batched_priority = jax.vmap(functools.partial(priority, max_weight=config.max_priority_weight), in_axes=1)

    def loss(parameters: Parameters, batch: Batch, key: jax.Array) -> LossOutput:
        steps, inputs, memory = replayed_inputs(batch.data)
        online_key, target_key = jax.random.split(key)
        unroll = functools.partial(burn_in_and_unroll, networks, inputs=inputs, memory=memory, burn_in=burn_in)
        q, trained = unroll(parameters.online["q"], online_key, is_training=True)
        q_target, _ = unroll(parameters.target["q"], target_key, is_training=False)
        legal = action_mask(steps.observation)
        q_selector = mask_logits(q, None if legal is None else legal[burn_in:])

        trace = slice(burn_in, -1)
        a_tm1 = steps.action[trace]
        r_t = steps.reward[trace]
        discount_t = config.discount * steps.discount[trace]
        mask = steps.mask[trace]
        errors = batched_td_errors(q[:-1], a_tm1, r_t, discount_t, q_target[1:], q_selector[1:], mask)

        exponent = annealed_exponent(
            config.importance_sampling_exponent, config.importance_sampling_anneal_updates, parameters.updates
        )
        weights = importance_weights(batch.probability, exponent)
        return LossOutput(
            loss=0.5 * jnp.sum(weights * errors**2) / jnp.maximum(1, mask.sum()),
            metrics={"q": masked_mean(q[:-1].max(-1), mask), "td_error": masked_mean(abs(errors), mask)},
            priorities=batched_priority(errors, mask) + MIN_PRIORITY,
            statistics=typical_reward(steps, parameters.statistics) | new_state("q", trained),
        )

    return loss


def burn_in_and_unroll(
    networks: SequenceNetworks,
    params: Nest,
    key: jax.Array,
    inputs: StepInputs,
    memory: Nest,
    burn_in: int,
    is_training: bool,
) -> tuple[jax.Array, Nest]:
    """The network's outputs after the burn-in: the first steps, which only warm the memory and have no gradient.

    Args:
        networks: The recurrent Q-network.
        params: Its weights.
        key: For its randomness, if it has any.
        inputs: Each leaf `[time, batch, ...]`.
        memory: The memory before the first step, `[batch, ...]`.
        burn_in: The number of steps in the burn-in.
        is_training: Whether the steps after it run as `Network.train`.

    Returns:
        Action values, `[time − burn_in, batch, actions]`, and the weights with the state that training has left.
    """
    if burn_in:
        warm_up = jax.tree.map(lambda leaf: leaf[:burn_in], inputs)
        _, memory = networks.unroll.sample(jax.lax.stop_gradient(params), key, warm_up, memory)
    trace = jax.tree.map(lambda leaf: leaf[burn_in:], inputs)
    (q_values, _), params = sample_or_train(networks.unroll, params, key, is_training, trace, memory)
    return q_values, params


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
