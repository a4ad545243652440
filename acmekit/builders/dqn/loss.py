"""DQN's loss over its network."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from acme.types import Transition

from acmekit import losses
from acmekit.builders.dqn.config import DQNConfig
from acmekit.builders.dqn.heads import ItemLosses, Step, make_head
from acmekit.learners.priorities import MAX_NORMALISED_PRIORITY, MIN_PRIORITY, annealed_weights
from acmekit.networks import DQNNetworks, action_mask, mask_logits
from acmekit.networks.layers import network_key
from acmekit.networks.state import new_state
from acmekit.types import Batch, LossOutput, Nest, Parameters


class Comparison(NamedTuple):
    """A batch's predictions beside their targets."""

    items: ItemLosses
    errors: jax.Array
    """The temporal-difference errors of the mean returns, `[batch]`."""
    q_tm1: jax.Array
    """The online action values at the transitions' starts, `[batch, actions]`."""


class QLearning:
    """Compares a Q-network's outputs with their one-step or n-step targets."""

    def __init__(self, networks: DQNNetworks, config: DQNConfig) -> None:
        self._network = networks.q
        self._config = config
        self._head = make_head(config)

    def loss(self, parameters: Parameters, batch: Batch, key: jax.Array) -> LossOutput:
        """DQN's loss (Mnih et al., 2015), with the importance weights of prioritised replay (Schaul et al., 2016)."""
        online = parameters.online["q"]
        outputs_tm1, with_new_state = self._network.train(online, key, batch.data.observation)
        items, errors, q_tm1 = self._compare(outputs_tm1, online, parameters.target["q"], batch.data, key)
        return LossOutput(
            loss=jnp.mean(annealed_weights(self._config, parameters, batch) * items.losses),
            metrics={"q": q_tm1.max(-1), "td_error": jnp.abs(errors)},
            priorities=self._limited(items.priorities),
            statistics=new_state("q", with_new_state),
        )

    def first_priorities(self, params: Nest, items: Transition) -> jax.Array:
        """The priorities that an actor gives to new transitions, with its own weights as the target's too."""
        outputs_tm1 = self._network.apply(params, items.observation)
        return self._limited(self._compare(outputs_tm1, params, params, items, key=None).items.priorities)

    def _limited(self, priorities: jax.Array) -> jax.Array:
        """Priorities with which every item can be drawn and, if rewards have a known size, no outlier fills a batch."""
        if self._config.reward_normaliser():
            priorities = jnp.minimum(priorities, MAX_NORMALISED_PRIORITY)
        return priorities + MIN_PRIORITY

    def _compare(
        self, outputs_tm1: jax.Array, online: Nest, target: Nest, items: Transition, key: jax.Array | None
    ) -> Comparison:
        config, head = self._config, self._head

        def run(params: Nest, observation: Nest, draw: int) -> jax.Array:
            if key is None:
                return self._network.apply(params, observation)
            return self._network.sample(params, jax.random.fold_in(network_key(key), draw), observation)

        outputs_t = run(target, items.next_observation, draw=1)
        q_tm1, q_t = head.values(outputs_tm1), head.values(outputs_t)
        taken_tm1 = jax.nn.one_hot(items.action, q_tm1.shape[-1])
        r_t, discount_t = items.reward, config.discount * items.discount
        if config.munchausen:
            log_policy_tm1 = self._log_policy(head.values(run(target, items.observation, draw=2)), items.observation)
            log_policy_t = self._log_policy(q_t, items.next_observation)
            reward = functools.partial(
                losses.dqn.munchausen_reward, alpha=config.munchausen_alpha, temperature=config.munchausen_temperature
            )
            r_t = jax.vmap(reward)(log_policy_tm1, items.action, r_t, discount_t, log_policy_t)
            policy_t = jnp.exp(log_policy_t)
            targets = r_t + discount_t * jnp.sum(policy_t * q_t, axis=-1)
            errors = jax.lax.stop_gradient(targets) - jnp.sum(taken_tm1 * q_tm1, axis=-1)
        else:
            selector = head.values(run(online, items.next_observation, draw=2)) if config.double_q else q_t
            selector = mask_logits(selector, action_mask(items.next_observation))
            policy_t = jax.nn.one_hot(selector.argmax(-1), selector.shape[-1])
            errors = jax.vmap(losses.dqn.td_error)(q_tm1, items.action, r_t, discount_t, q_t, selector)
        step = Step(taken_tm1, r_t, discount_t, policy_t)
        return Comparison(head.item_losses(outputs_tm1, outputs_t, step, errors), errors, q_tm1)

    def _log_policy(self, q_values: jax.Array, observation: Nest) -> jax.Array:
        """Munchausen's soft policy over the legal actions."""
        logits = q_values / self._config.munchausen_temperature
        return jax.nn.log_softmax(mask_logits(logits, action_mask(observation)))
