"""DQN's loss, and the terms that it is made of."""

import functools

import chex
import jax
import jax.numpy as jnp
from acme.types import Transition

from acmekit.builders.dqn.config import DQNConfig
from acmekit.builders.dqn.heads import Backup, make_head
from acmekit.losses.priorities import MIN_PRIORITY, annealed_exponent, importance_weights
from acmekit.networks import Network, action_mask, mask_logits
from acmekit.networks.layers import network_key
from acmekit.networks.state import new_state
from acmekit.types import Batch, LossOutput, Nest, Parameters

# Normalised rewards are about 1, so a larger error is an outlier, which would otherwise fill every batch.
_MAX_NORMALISED_PRIORITY = 100.0


class DQNLoss:
    """DQN's loss (Mnih et al., 2015), with the importance weights of prioritised replay (Schaul et al., 2016).

    Args:
        network: The Q-network, whose weights are the part "q".
        config: DQN's settings.
    """

    def __init__(self, network: Network, config: DQNConfig) -> None:
        self._network = network
        self._config = config
        self._head = make_head(config)

    def __call__(self, parameters: Parameters, batch: Batch, key: jax.Array) -> LossOutput:
        """The loss of a batch of transitions, and their new priorities."""
        config = self._config
        online, target = parameters.online["q"], parameters.target["q"]
        online_tm1, trained = self._network.train(online, key, batch.data.observation)
        backup = self._backup(online_tm1, online, target, batch.data, key)
        losses, priorities = self._head.losses(backup)

        exponent = annealed_exponent(
            config.importance_sampling_exponent, config.importance_sampling_anneal_updates, parameters.updates
        )
        return LossOutput(
            loss=jnp.mean(importance_weights(batch.probability, exponent) * losses),
            metrics={"q": self._head.q_values(online_tm1).max(-1), "td_error": jnp.abs(backup.td_errors)},
            priorities=self._clip_priorities(priorities),
            statistics=new_state("q", trained),
        )

    def actor_priorities(self, params: Nest, transitions: Transition) -> jax.Array:
        """The priorities that an actor gives to new transitions, with its own weights as the target's too."""
        online_tm1 = self._network.apply(params, transitions.observation)
        backup = self._backup(online_tm1, params, params, transitions, key=None)
        return self._clip_priorities(self._head.losses(backup).priorities)

    def _backup(
        self, online_tm1: jax.Array, online: Nest, target: Nest, transitions: Transition, key: jax.Array | None
    ) -> Backup:
        """The transitions' targets. With a key, each pass of a noisy network draws its own noise."""
        config, head = self._config, self._head
        o_tm1, o_t = transitions.observation, transitions.next_observation
        a_tm1, r_t = transitions.action, transitions.reward
        discount_t = config.discount * transitions.discount

        def forward(params: Nest, observation: Nest, draw: int) -> jax.Array:
            if key is None:
                return self._network.apply(params, observation)
            return self._network.sample(params, jax.random.fold_in(network_key(key), draw), observation)

        target_t = forward(target, o_t, draw=1)
        q_tm1, q_t = head.q_values(online_tm1), head.q_values(target_t)
        num_actions = q_tm1.shape[-1]
        one_hot_a_tm1 = jax.nn.one_hot(a_tm1, num_actions)

        if config.munchausen:
            log_policy_tm1 = self._soft_log_policy(head.q_values(forward(target, o_tm1, draw=2)), o_tm1)
            log_policy_t = self._soft_log_policy(q_t, o_t)
            reward = functools.partial(
                munchausen_reward, alpha=config.munchausen_alpha, temperature=config.munchausen_temperature
            )
            r_t = jax.vmap(reward)(log_policy_tm1, a_tm1, r_t, discount_t, log_policy_t)
            policy_t = jnp.exp(log_policy_t)
            targets = r_t + discount_t * jnp.sum(policy_t * q_t, axis=-1)
            td_errors = jax.lax.stop_gradient(targets) - jnp.sum(one_hot_a_tm1 * q_tm1, axis=-1)
        else:
            q_t_selector = head.q_values(forward(online, o_t, draw=2)) if config.double_q else q_t
            q_t_selector = mask_logits(q_t_selector, action_mask(o_t))
            policy_t = jax.nn.one_hot(q_t_selector.argmax(-1), num_actions)
            td_errors = jax.vmap(td_error)(q_tm1, a_tm1, r_t, discount_t, q_t, q_t_selector)
        return Backup(online_tm1, one_hot_a_tm1, r_t, discount_t, policy_t, target_t, td_errors)

    def _soft_log_policy(self, q_values: jax.Array, observation: Nest) -> jax.Array:
        """Munchausen's policy: a softmax over the legal actions."""
        logits = q_values / self._config.munchausen_temperature
        return jax.nn.log_softmax(mask_logits(logits, action_mask(observation)))

    def _clip_priorities(self, priorities: jax.Array) -> jax.Array:
        if self._config.reward_normaliser():
            priorities = jnp.minimum(priorities, _MAX_NORMALISED_PRIORITY)
        return priorities + MIN_PRIORITY


def td_error(
    q_tm1: jax.Array, a_tm1: jax.Array, r_t: jax.Array, discount_t: jax.Array, q_t: jax.Array, q_t_selector: jax.Array
) -> jax.Array:
    """One transition's Q-learning error (Mnih et al., 2015), or double Q error (van Hasselt et al., 2016).

    Args:
        q_tm1: Action values at the transition's start, `[actions]`.
        a_tm1: The action taken, `[]`.
        r_t: The reward, `[]`.
        discount_t: The discount of the value that follows, `[]`.
        q_t: Action values at the transition's end, which value the next action, `[actions]`.
        q_t_selector: Action values that pick the next action, `[actions]`. Plain Q-learning passes `q_t`.

    Returns:
        The target less the taken action's value, `[]`. Only `q_tm1` has a gradient.
    """
    chex.assert_rank([q_tm1, a_tm1, r_t, discount_t, q_t, q_t_selector], [1, 0, 0, 0, 1, 1])
    target = r_t + discount_t * q_t[jnp.argmax(q_t_selector)]
    # A multiplication rather than an index, whose gradient would be a slow scatter.
    return jax.lax.stop_gradient(target) - jnp.sum(q_tm1 * jax.nn.one_hot(a_tm1, len(q_tm1)))


def munchausen_reward(
    log_policy_tm1: jax.Array,
    a_tm1: jax.Array,
    r_t: jax.Array,
    discount_t: jax.Array,
    log_policy_t: jax.Array,
    alpha: float,
    temperature: float,
) -> jax.Array:
    """One transition's reward with the two further terms of Munchausen DQN's target (Vieillard et al., 2020).

    The target is this, plus the discounted mean of the next action values under the next policy.

    Args:
        log_policy_tm1: The log-softmax of the target network's values over the temperature, at the start, `[actions]`.
        a_tm1: The action taken, `[]`.
        r_t: The reward, `[]`.
        discount_t: The discount of the value that follows, `[]`.
        log_policy_t: That log-softmax at the transition's end, `[actions]`.
        alpha: The weight of the taken action's log-probability, which is clipped at −1 once scaled.
        temperature: The policy's temperature τ.

    Returns:
        The reward, `[]`.
    """
    chex.assert_rank([log_policy_tm1, a_tm1, r_t, discount_t, log_policy_t], [1, 0, 0, 0, 1])
    bonus = alpha * jnp.maximum(temperature * log_policy_tm1[a_tm1], -1.0)
    entropy_t = -jnp.sum(jnp.exp(log_policy_t) * log_policy_t)
    return r_t + bonus + discount_t * temperature * entropy_t
