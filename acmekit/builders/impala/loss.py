"""IMPALA's loss over its network."""

import functools

import jax
import jax.numpy as jnp

from acmekit import losses
from acmekit.builders.impala.config import IMPALAConfig
from acmekit.learners.parts import Loss
from acmekit.learners.sequences import replayed_inputs, typical_reward
from acmekit.networks import SequenceNetworks, action_mask, mask_logits
from acmekit.networks.distributions import from_logits
from acmekit.networks.state import new_state
from acmekit.specs import EnvironmentSpec
from acmekit.types import Batch, LossOutput, Parameters


def make_loss(networks: SequenceNetworks, config: IMPALAConfig, spec: EnvironmentSpec) -> Loss:
    """IMPALA's loss (Espeholt et al., 2018): V-trace's policy and value losses, less an entropy bonus.

    Args:
        networks: The network, whose weights are the part "network" and whose outputs are the logits and the value.
        config: IMPALA's settings.
        spec: The environment's spec, whose actions decide the kind of distribution.

    Returns:
        A loss over unrolls, `[batch, time, ...]`, whose extras hold the actor's logits.
    """
    vtrace = functools.partial(losses.impala.vtrace, lambda_=config.vtrace_lambda, max_rho=config.max_rho)
    batched_vtrace = jax.vmap(vtrace, in_axes=1, out_axes=1)

    def loss(parameters: Parameters, batch: Batch, key: jax.Array) -> LossOutput:
        rows, inputs, memory = replayed_inputs(batch.data)
        ((logits, values), _), with_new_state = networks.unroll.train(parameters.online["network"], key, inputs, memory)
        steps = jax.tree.map(lambda leaf: leaf[:-1], rows)
        policy = from_logits(spec.actions, mask_logits(logits[:-1], action_mask(steps.observation)))
        sample = steps.extras.get("unclipped_action", steps.action)
        log_prob = policy.log_prob(sample)
        behaviour_log_prob = from_logits(spec.actions, steps.extras["logits"]).log_prob(sample)
        log_rho = jnp.where(steps.mask, log_prob - behaviour_log_prob, 0)
        limit = config.max_abs_reward or jnp.inf
        r_t = config.reward_scale * jnp.clip(steps.reward, -limit, limit)
        discount_t = config.discount * steps.discount
        rho_tm1 = jnp.exp(jax.lax.stop_gradient(log_rho))
        errors, advantages = batched_vtrace(values[:-1], values[1:], r_t, discount_t, rho_tm1, steps.mask)

        mean = functools.partial(losses.masked_mean, mask=steps.mask)
        metrics = {
            "policy_loss": mean(-advantages * log_prob),
            "value_loss": mean(0.5 * errors**2),
            "entropy": mean(policy.entropy()),
            "log_rho": mean(jnp.abs(log_rho)),
            "policy_lag": mean(parameters.updates - steps.extras["learner_steps"]),
        }
        total = metrics["policy_loss"] + config.baseline_cost * metrics["value_loss"]
        total -= config.entropy_cost * metrics["entropy"]
        statistics = typical_reward(rows, parameters.statistics) | new_state("network", with_new_state)
        return LossOutput(total, metrics, statistics=statistics)

    return loss
