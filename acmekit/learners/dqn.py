"""DQN's loss over its network."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from acme.types import Transition

from acmekit import losses
from acmekit.learners.priorities import MIN_PRIORITY, annealed_weights
from acmekit.learners.update import Loss
from acmekit.networks import DQNNetworks, action_mask, mask_logits
from acmekit.types import Batch, LossOutput, Nest, Parameters


def td_errors(networks: DQNNetworks, config: Any, online: Nest, target: Nest, items: Transition) -> tuple[Any, Any]:
    """The errors of a batch of transitions, and the action values at their starts."""
    q_tm1 = networks.q.apply(online, items.observation)
    q_t = networks.q.apply(target, items.next_observation)
    selector = networks.q.apply(online, items.next_observation) if config.double_q else q_t
    selector = mask_logits(selector, action_mask(items.next_observation))
    discount_t = config.discount * items.discount
    return jax.vmap(losses.dqn.td_error)(q_tm1, items.action, items.reward, discount_t, q_t, selector), q_tm1


def make_loss(networks: DQNNetworks, config: Any) -> Loss:
    def loss(parameters: Parameters, batch: Batch, key: jax.Array) -> LossOutput:
        errors, q = td_errors(networks, config, parameters.online["q"], parameters.target["q"], batch.data)
        each = optax.huber_loss(errors, delta=config.huber_loss_parameter)
        metrics = {"q": q.max(-1), "td_error": jnp.abs(errors)}
        return LossOutput(
            jnp.mean(annealed_weights(config, parameters, batch) * each), metrics, jnp.abs(errors) + MIN_PRIORITY
        )

    return loss
