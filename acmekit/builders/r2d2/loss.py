"""R2D2's loss over its network."""

import functools

import jax
import jax.numpy as jnp

from acmekit import losses
from acmekit.builders.r2d2.config import R2D2Config
from acmekit.learners.parts import Loss
from acmekit.learners.priorities import MIN_PRIORITY, annealed_weights
from acmekit.learners.sequences import replayed_inputs, typical_reward
from acmekit.networks import SequenceNetworks, StepInputs, action_mask, mask_logits
from acmekit.networks.base import sample_or_train
from acmekit.networks.state import new_state
from acmekit.types import Batch, LossOutput, Nest, Parameters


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


def make_loss(networks: SequenceNetworks, config: R2D2Config) -> Loss:
    """R2D2's loss (Kapturowski et al., 2019): squared n-step double Q errors, with importance weights.

    Args:
        networks: The recurrent Q-network, whose weights are the part "q".
        config: R2D2's settings.

    Returns:
        A loss over sequences, `[batch, time, ...]`, that also gives each sequence a priority.
    """
    burn_in = config.burn_in_length
    td_errors = functools.partial(losses.r2d2.td_errors, n=config.n_step, epsilon=config.rescaling_epsilon)
    priority = functools.partial(losses.r2d2.priority, max_weight=config.max_priority_weight)

    def loss(parameters: Parameters, batch: Batch, key: jax.Array) -> LossOutput:
        rows, inputs, memory = replayed_inputs(batch.data)
        online_key, target_key = (None, None) if key is None else jax.random.split(key)
        unroll = functools.partial(burn_in_and_unroll, networks, inputs=inputs, memory=memory, burn_in=burn_in)
        q, with_new_state = unroll(parameters.online["q"], online_key, is_training=True)
        q_target, _ = unroll(parameters.target["q"], target_key, is_training=False)
        legal = action_mask(rows.observation)
        selector = mask_logits(q, None if legal is None else legal[burn_in:])
        trace = slice(burn_in, -1)
        a_tm1 = rows.action[trace]
        r_t = rows.reward[trace]
        discount_t = config.discount * rows.discount[trace]
        mask = rows.mask[trace]
        errors = jax.vmap(td_errors, in_axes=1, out_axes=1)(
            q[:-1], a_tm1, r_t, discount_t, q_target[1:], selector[1:], mask
        )
        weights = annealed_weights(config, parameters, batch)
        return LossOutput(
            loss=0.5 * jnp.sum(weights * errors**2) / jnp.maximum(1, mask.sum()),
            metrics={"q": losses.masked_mean(q[:-1].max(-1), mask), "td_error": losses.masked_mean(abs(errors), mask)},
            priorities=jax.vmap(priority, in_axes=1)(errors, mask) + MIN_PRIORITY,
            statistics=typical_reward(rows, parameters.statistics) | new_state("q", with_new_state),
        )

    return loss
