"""SAC's losses over its networks."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from acme.types import Transition

from acmekit import losses
from acmekit.builders.sac.config import SACConfig
from acmekit.learners.parts import Loss, PartNames
from acmekit.learners.priorities import MIN_PRIORITY
from acmekit.networks import SACNetworks, TanhGaussian, as_network
from acmekit.networks.distributions import from_bounds
from acmekit.networks.state import new_state
from acmekit.specs import EnvironmentSpec
from acmekit.types import Batch, LossOutput, Nest, Parameters


class _CriticOutputs(NamedTuple):
    """The critics' values or quantiles, `[critics, batch, ...]`, at both ends of some transitions."""

    q_tm1: jax.Array
    q_t: jax.Array
    with_new_state: tuple[Nest, ...]


class SACLosses:
    """The losses of soft actor-critic with a learned temperature (Haarnoja et al., 2018), over transitions.

    Args:
        networks: The policy and the critic. The part "critic" holds a set of the critic's weights for each critic.
        config: SAC's settings.
        spec: The environment's spec, whose bounds scale the stored actions to ±1.
    """

    def __init__(self, networks: SACNetworks, config: SACConfig, spec: EnvironmentSpec) -> None:
        self._policy = as_network(networks.policy)
        self._critic = as_network(networks.critic)
        self._config = config
        self._action_spec = spec.actions
        by_size = config.target_entropy_per_action * math.prod(spec.actions.shape)
        self._target_entropy = by_size if config.target_entropy is None else config.target_entropy

    def by_part(self) -> dict[PartNames, Loss]:
        """Each loss by the parts that it trains, in the order in which they are applied."""
        return {"critic": self.critic_loss, ("policy", "log_temperature"): self.policy_loss}

    def critic_loss(self, parameters: Parameters, batch: Batch, key: jax.Array) -> LossOutput:
        """The critics' squared errors or, with quantiles, their quantile loss against TQC's targets."""
        config, items = self._config, batch.data
        policy_key, critic_key = jax.random.split(jax.random.fold_in(key, 1))
        policy_t = TanhGaussian(*self._policy.sample(parameters.online["policy"], policy_key, items.next_observation))
        a_t, log_prob_t = policy_t.sample_and_log_prob(key)
        q_tm1, q_t, with_new_state = self._critic_outputs(parameters, items, a_t, critic_key)
        r_t = config.reward_scale * items.reward
        discount_t = config.discount * items.discount
        alpha = self._temperature(parameters)
        if config.critic_quantiles:
            targets = losses.sac.truncated_targets(r_t, discount_t, q_t, log_prob_t, alpha, config.dropped_quantiles)
            over_critics = jax.vmap(jax.vmap(losses.distributional.quantile_loss), in_axes=(0, None))
            item_losses = over_critics(q_tm1, targets).sum(0) / config.critic_quantiles
            errors = targets.mean(-1) - q_tm1.mean(-1)
        else:
            errors = losses.sac.td_errors(q_tm1, r_t, discount_t, q_t, log_prob_t, alpha)
            item_losses = 0.5 * jnp.sum(errors**2, axis=0)
        weights = losses.importance_weights(batch.probability, config.importance_sampling_exponent)
        return LossOutput(
            loss=jnp.mean(weights * item_losses),
            metrics={"q": q_tm1},
            priorities=jnp.abs(errors).mean(0) + MIN_PRIORITY,
            statistics=new_state("critic", with_new_state),
        )

    def policy_loss(self, parameters: Parameters, batch: Batch, key: jax.Array) -> LossOutput:
        """Minus the soft value of the policy's actions, and the temperature's loss."""
        observation = batch.data.observation
        policy_key, critic_key = jax.random.split(jax.random.fold_in(key, 1))
        outputs, with_new_state = self._policy.train(parameters.online["policy"], policy_key, observation)
        action, log_prob = TanhGaussian(*outputs).sample_and_log_prob(key)
        alpha = self._temperature(parameters)
        q = self._values(parameters.online["critic"], critic_key, observation, action)
        if self._config.critic_quantiles:  # The targets have been truncated already, so the policy takes the mean.
            q = q.mean((0, 2))[None]
        elif self._config.policy_critic == "mean":
            q = q.mean(0, keepdims=True)
        loss = losses.sac.policy_loss(q, log_prob, alpha)
        if self._config.entropy_coefficient is None:
            loss += losses.sac.temperature_loss(parameters.online["log_temperature"], log_prob, self._target_entropy)
        metrics = {"entropy": -log_prob, "temperature": alpha}
        return LossOutput(loss, metrics, statistics=new_state("policy", with_new_state))

    def _temperature(self, parameters: Parameters) -> jax.Array:
        fixed = self._config.entropy_coefficient
        return jnp.exp(parameters.online["log_temperature"]) if fixed is None else jnp.float32(fixed)

    def _critic_outputs(
        self, parameters: Parameters, items: Transition, a_t: jax.Array, key: jax.Array
    ) -> _CriticOutputs:
        online_key, target_key = jax.random.split(key)
        inputs_tm1 = (items.observation, from_bounds(self._action_spec, items.action))
        inputs_t = (items.next_observation, a_t)
        if self._config.target_critics:
            q_tm1, with_new_state = self._trained_values(parameters.online["critic"], online_key, *inputs_tm1)
            q_t = self._values(parameters.target["critic"], target_key, *inputs_t)
        else:
            # Both ends go through as one batch, so that batch norm treats them alike (Bhatt et al., 2024).
            both = jax.tree.map(lambda first, second: jnp.concatenate([first, second]), inputs_tm1, inputs_t)
            values, with_new_state = self._trained_values(parameters.online["critic"], online_key, *both)
            q_tm1, q_t = jnp.split(values, 2, axis=1)
        return _CriticOutputs(q_tm1, q_t, with_new_state)

    def _values(self, twins: Nest, key: jax.Array, observation: Nest, action: jax.Array) -> jax.Array:
        keys = jax.random.split(key, len(twins))
        return jnp.stack([self._critic.sample(*each, observation, action) for each in zip(twins, keys, strict=True)])

    def _trained_values(
        self, twins: Nest, key: jax.Array, observation: Nest, action: jax.Array
    ) -> tuple[jax.Array, tuple[Nest, ...]]:
        keys = jax.random.split(key, len(twins))
        results = [self._critic.train(*each, observation, action) for each in zip(twins, keys, strict=True)]
        values, with_new_state = zip(*results, strict=True)
        return jnp.stack(values), with_new_state
