"""SAC's losses over its networks."""

import math

import jax
import jax.numpy as jnp

from acmekit import losses
from acmekit.builders.sac.config import SACConfig
from acmekit.learners.priorities import MIN_PRIORITY
from acmekit.learners.update import Loss, PartNames
from acmekit.networks import SACNetworks, TanhGaussian
from acmekit.networks.distributions import from_bounds
from acmekit.specs import EnvironmentSpec
from acmekit.types import Batch, LossOutput, Nest, Parameters


def make_losses(networks: SACNetworks, config: SACConfig, spec: EnvironmentSpec) -> dict[PartNames, Loss]:
    """The losses of soft actor-critic with a learned temperature (Haarnoja et al., 2018).

    Args:
        networks: The policy and the critic. The part "critic" holds two sets of the critic's weights.
        config: SAC's settings.
        spec: The environment's spec, whose bounds scale the stored actions to ±1.

    Returns:
        Losses over transitions, `[batch, ...]`: the critics', then that of the policy and the temperature.
    """
    target_entropy = -math.prod(spec.actions.shape) if config.target_entropy is None else config.target_entropy

    def values(twins: Nest, observation: Nest, action: jax.Array) -> jax.Array:
        return jnp.stack([networks.critic.apply(params, observation, action) for params in twins])

    def sample(parameters: Parameters, observation: Nest, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        return TanhGaussian(*networks.policy.apply(parameters.online["policy"], observation)).sample_and_log_prob(key)

    def temperature(parameters: Parameters) -> jax.Array:
        fixed = config.entropy_coefficient
        return jnp.exp(parameters.online["log_temperature"]) if fixed is None else jnp.float32(fixed)

    def critic_loss(parameters: Parameters, batch: Batch, key: jax.Array) -> LossOutput:
        items = batch.data
        a_t, log_prob_t = sample(parameters, items.next_observation, key)
        q_t = values(parameters.target["critic"], items.next_observation, a_t)
        q_tm1 = values(parameters.online["critic"], items.observation, from_bounds(spec.actions, items.action))
        r_t = config.reward_scale * items.reward
        discount_t = config.discount * items.discount
        errors = losses.sac.td_errors(q_tm1, r_t, discount_t, q_t, log_prob_t, temperature(parameters))
        weights = losses.importance_weights(batch.probability, config.importance_sampling_exponent)
        loss = 0.5 * jnp.mean(weights * jnp.sum(errors**2, axis=0))
        return LossOutput(loss, metrics={"q": q_tm1}, priorities=jnp.abs(errors).mean(0) + MIN_PRIORITY)

    def policy_loss(parameters: Parameters, batch: Batch, key: jax.Array) -> LossOutput:
        action, log_prob = sample(parameters, batch.data.observation, key)
        alpha = temperature(parameters)
        q = values(parameters.online["critic"], batch.data.observation, action)
        loss = losses.sac.policy_loss(q, log_prob, alpha)
        if config.entropy_coefficient is None:
            loss += losses.sac.temperature_loss(parameters.online["log_temperature"], log_prob, target_entropy)
        return LossOutput(loss, {"entropy": -log_prob, "temperature": alpha})

    return {"critic": critic_loss, ("policy", "log_temperature"): policy_loss}
