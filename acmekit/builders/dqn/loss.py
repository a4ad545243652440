"""DQN's loss over its network."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from acme.types import Transition

from acmekit import losses
from acmekit.builders.dqn.config import DQNConfig
from acmekit.learners.priorities import MIN_PRIORITY, annealed_weights
from acmekit.learners.update import Loss
from acmekit.networks import DQNNetworks, action_mask, mask_logits
from acmekit.types import Batch, LossOutput, Nest, Parameters


class TDErrors(NamedTuple):
    """A batch's temporal-difference errors, `[batch]`, and the action values behind them, `[batch, actions]`."""

    errors: jax.Array
    q_tm1: jax.Array


def td_errors(networks: DQNNetworks, config: DQNConfig, online: Nest, target: Nest, items: Transition) -> TDErrors:
    """The Q-learning errors of a batch of transitions, with double Q (van Hasselt et al., 2016) if it is on.

    Args:
        networks: The Q-network.
        config: Gives the discount, and whether the online network picks the next action.
        online: The weights that are trained.
        target: The weights that value the next action.
        items: Transitions, each leaf `[batch, ...]`.

    Returns:
        The errors, and the online action values at the transitions' starts.
    """
    q_tm1 = networks.q.apply(online, items.observation)
    q_t = networks.q.apply(target, items.next_observation)
    selector = networks.q.apply(online, items.next_observation) if config.double_q else q_t
    selector = mask_logits(selector, action_mask(items.next_observation))
    discount_t = config.discount * items.discount
    errors = jax.vmap(losses.dqn.td_error)(q_tm1, items.action, items.reward, discount_t, q_t, selector)
    return TDErrors(errors, q_tm1)


def make_loss(networks: DQNNetworks, config: DQNConfig) -> Loss:
    """DQN's loss (Mnih et al., 2015), with the importance weights of prioritised replay (Schaul et al., 2016).

    Args:
        networks: The Q-network, whose weights are the part "q".
        config: DQN's settings.

    Returns:
        A loss over transitions, `[batch, ...]`, that also gives each its absolute error as a priority.
    """

    def loss(parameters: Parameters, batch: Batch, key: jax.Array) -> LossOutput:
        errors, q_tm1 = td_errors(networks, config, parameters.online["q"], parameters.target["q"], batch.data)
        item_losses = optax.huber_loss(errors, delta=config.huber_loss_parameter)
        metrics = {"q": q_tm1.max(-1), "td_error": jnp.abs(errors)}
        return LossOutput(
            loss=jnp.mean(annealed_weights(config, parameters, batch) * item_losses),
            metrics=metrics,
            priorities=jnp.abs(errors) + MIN_PRIORITY,
        )

    return loss
