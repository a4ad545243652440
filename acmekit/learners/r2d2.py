"""R2D2's loss over its network."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from acmekit import losses
from acmekit.learners.priorities import MIN_PRIORITY, annealed_weights
from acmekit.learners.sequences import replayed_inputs, typical_reward
from acmekit.learners.update import Loss
from acmekit.networks import SequenceNetworks, StepInputs, action_mask, mask_logits
from acmekit.types import Batch, LossOutput, Nest, Parameters


def burn_in_and_unroll(networks: SequenceNetworks, params: Nest, inputs: StepInputs, memory: Nest, burn_in: int) -> Any:
    """The outputs after the burn-in, which only warms the memory and has no gradient."""
    if burn_in:
        warm_up = jax.tree.map(lambda leaf: leaf[:burn_in], inputs)
        _, memory = networks.unroll.apply(jax.lax.stop_gradient(params), warm_up, memory)
    return networks.unroll.apply(params, jax.tree.map(lambda leaf: leaf[burn_in:], inputs), memory)[0]


def make_loss(networks: SequenceNetworks, config: Any) -> Loss:
    burn_in = config.burn_in_length
    td_errors = functools.partial(losses.r2d2.td_errors, n=config.n_step, epsilon=config.rescaling_epsilon)
    priority = functools.partial(losses.r2d2.priority, max_weight=config.max_priority_weight)

    def loss(parameters: Parameters, batch: Batch, key: jax.Array) -> LossOutput:
        rows, inputs, memory = replayed_inputs(batch.data)
        q = burn_in_and_unroll(networks, parameters.online["q"], inputs, memory, burn_in)
        q_target = burn_in_and_unroll(networks, parameters.target["q"], inputs, memory, burn_in)
        legal = action_mask(rows.observation)
        selector = mask_logits(q, None if legal is None else legal[burn_in:])
        a_tm1, r_t, discount_t, mask = (
            leaf[burn_in:-1] for leaf in (rows.action, rows.reward, rows.discount, rows.mask)
        )
        errors = jax.vmap(td_errors, in_axes=1, out_axes=1)(
            q[:-1], a_tm1, r_t, config.discount * discount_t, q_target[1:], selector[1:], mask
        )
        return LossOutput(
            loss=0.5 * jnp.sum(annealed_weights(config, parameters, batch) * errors**2) / jnp.maximum(1, mask.sum()),
            metrics={"q": losses.masked_mean(q[:-1].max(-1), mask), "td_error": losses.masked_mean(abs(errors), mask)},
            priorities=jax.vmap(priority, in_axes=1)(errors, mask) + MIN_PRIORITY,
            statistics=typical_reward(rows, parameters.statistics),
        )

    return loss
