"""CQL's losses (Kumar et al., 2020): DQN's and SAC's, with penalties that keep the values of unseen actions low."""

import math

import chex
import jax
import jax.numpy as jnp

from acmekit.builders.cql.config import CQLConfig
from acmekit.builders.sac.networks import SACNetworks
from acmekit.learners import Loss
from acmekit.networks import Network, TanhGaussian, action_mask, from_bounds, mask_logits
from acmekit.specs import EnvironmentSpec
from acmekit.types import Batch, LossOutput, Parameters

_DISCRETE_WEIGHT = 1.0
_BOX_WEIGHT = 0.5  # The authors' 1, beside a squared error that is half of theirs.
_MIN_VARIANCE = 1e-4


def with_discrete_penalty(td_loss: Loss, q: Network, config: CQLConfig) -> Loss:
    """DQN's loss on the part "q", with the penalty over the legal actions."""

    def loss(parameters: Parameters, batch: Batch, key: jax.Array) -> LossOutput:
        observation = batch.data.observation
        q_tm1, _ = q.train(parameters.online["q"], key, observation)
        penalties = jax.vmap(discrete_penalty)(mask_logits(q_tm1, action_mask(observation)), batch.data.action)
        return _add_penalty(td_loss(parameters, batch, key), penalties, config, _DISCRETE_WEIGHT)

    return loss


def with_sampled_penalty(td_loss: Loss, networks: SACNetworks, config: CQLConfig, spec: EnvironmentSpec) -> Loss:
    """SAC's loss on the part "critic", with each twin's penalty over uniform, own and recorded actions."""

    def loss(parameters: Parameters, batch: Batch, key: jax.Array) -> LossOutput:
        observation = batch.data.observation
        policy = TanhGaussian(*networks.policy.apply(parameters.online["policy"], observation))
        sampled, log_density = sample_actions(jax.random.fold_in(key, 2), policy, config.num_action_samples)
        actions = jnp.concatenate([from_bounds(spec.actions, batch.data.action)[None], sampled])
        # Counted as one more uniform sample, the recorded action bounds the penalty. Without it, a spike at that action
        # which is narrower than the samples would lower the penalty without end.
        log_density = jnp.concatenate([log_density[:1], log_density])
        # Mapped over the actions alone, so that an observation is encoded once for all of them.
        over_actions = jax.vmap(networks.critic.apply, in_axes=(None, None, 0))
        over_states = jax.vmap(sampled_penalty, in_axes=(1, 1, 0))
        values = [over_actions(twin, observation, actions) for twin in parameters.online["critic"]]
        penalties = jnp.stack([over_states(q, log_density, q[0]) for q in values]).sum(0)
        return _add_penalty(td_loss(parameters, batch, key), penalties, config, _BOX_WEIGHT)

    return loss


def with_cloning(policy_loss: Loss, networks: SACNetworks, config: CQLConfig, spec: EnvironmentSpec) -> Loss:
    """SAC's loss on the part "policy", with a pull of its mode towards the recorded actions."""

    def loss(parameters: Parameters, batch: Batch, key: jax.Array) -> LossOutput:
        output = policy_loss(parameters, batch, key)
        policy = TanhGaussian(*networks.policy.apply(parameters.online["policy"], batch.data.observation))
        cloning = cloning_loss(policy.mode(), from_bounds(spec.actions, batch.data.action))
        metrics = {**output.metrics, "cloning_loss": cloning}
        return output._replace(loss=output.loss + config.cloning_weight * cloning, metrics=metrics)

    return loss


def _add_penalty(output: LossOutput, penalties: jax.Array, config: CQLConfig, default_weight: float) -> LossOutput:
    weight = default_weight if config.conservative_weight is None else config.conservative_weight
    metrics = {**output.metrics, "td_loss": output.loss, "penalty": penalties}
    return output._replace(loss=output.loss + weight * penalties.mean(), metrics=metrics)


def sample_actions(key: jax.Array, policy: TanhGaussian, count: int) -> tuple[jax.Array, jax.Array]:
    """Uniform actions and then as many of the policy's, `[2 × count, batch, size]`, and the log-density of each."""
    uniform_key, policy_key = jax.random.split(key)
    own, own_log_density = jax.vmap(policy.sample_and_log_prob)(jax.random.split(policy_key, count))
    uniform = jax.random.uniform(uniform_key, own.shape, minval=-1)
    uniform_log_density = jnp.full_like(own_log_density, -own.shape[-1] * math.log(2))
    return jnp.concatenate([uniform, own]), jnp.concatenate([uniform_log_density, own_log_density])


def discrete_penalty(q: jax.Array, action: jax.Array) -> jax.Array:
    """One state's penalty with Discrete actions (Kumar et al., 2020).

    Args:
        q: The action values, `[actions]`.
        action: The recorded action, `[]`.

    Returns:
        The soft maximum of the values, less the recorded action's value, `[]`.
    """
    chex.assert_rank([q, action], [1, 0])
    return jax.nn.logsumexp(q) - q[action]


def sampled_penalty(q_sampled: jax.Array, log_density: jax.Array, q_recorded: jax.Array) -> jax.Array:
    """One state's penalty with continuous actions, whose soft maximum is estimated by importance sampling.

    Args:
        q_sampled: The values of some sampled actions, `[samples]`.
        log_density: The log-density with which each was drawn, `[samples]`.
        q_recorded: The value of the recorded action, `[]`.

    Returns:
        The soft maximum of the values, less the recorded action's value, `[]`.
    """
    chex.assert_equal_shape([q_sampled, log_density])
    chex.assert_rank([q_sampled, q_recorded], [1, 0])
    return jax.nn.logsumexp(q_sampled - log_density) - jnp.log(len(q_sampled)) - q_recorded


def cloning_loss(action: jax.Array, recorded: jax.Array) -> jax.Array:
    """Minus the log-likelihood of recorded actions, up to a constant, under Gaussians whose variances fit them best.

    Its gradient is the squared error's over that variance: strong on one expert's data, and weak on data of many kinds.

    Args:
        action: The policy's actions, `[batch, size]`, which are the Gaussians' means.
        recorded: The data set's, `[batch, size]`.

    Returns:
        The loss, `[]`.
    """
    chex.assert_equal_shape([action, recorded])
    variance = jnp.mean((action - recorded) ** 2, axis=0)
    return 0.5 * jnp.log(variance + _MIN_VARIANCE).sum()
