"""IMPALA's loss, and V-trace."""

import functools

import chex
import jax
import jax.numpy as jnp

from acmekit.builders.impala.config import IMPALAConfig
from acmekit.learners import Loss
from acmekit.losses import masked_mean
from acmekit.losses.sequences import replayed_inputs, typical_reward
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
    batched_vtrace = jax.vmap(
        functools.partial(vtrace, lambda_=config.vtrace_lambda, max_rho=config.max_rho), in_axes=1, out_axes=1
    )

    def loss(parameters: Parameters, batch: Batch, key: jax.Array) -> LossOutput:
        unrolls, inputs, memory = replayed_inputs(batch.data)
        ((logits, values), _), trained = networks.unroll.train(parameters.online["network"], key, inputs, memory)
        steps = jax.tree.map(lambda leaf: leaf[:-1], unrolls)  # The last time step is only an observation.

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

        mean = functools.partial(masked_mean, mask=steps.mask)
        metrics = {
            "policy_loss": mean(-advantages * log_prob),
            "value_loss": mean(0.5 * errors**2),
            "entropy": mean(policy.entropy()),
            "log_rho": mean(jnp.abs(log_rho)),
            "policy_lag": mean(parameters.updates - steps.extras["learner_steps"]),
        }
        total = metrics["policy_loss"] + config.baseline_cost * metrics["value_loss"]
        total -= config.entropy_cost * metrics["entropy"]
        statistics = typical_reward(unrolls, parameters.statistics) | new_state("network", trained)
        return LossOutput(total, metrics, statistics=statistics)

    return loss


def vtrace(
    v_tm1: jax.Array,
    v_t: jax.Array,
    r_t: jax.Array,
    discount_t: jax.Array,
    rho_tm1: jax.Array,
    mask: jax.Array,
    lambda_: float = 1.0,
    max_rho: float = 1.0,
) -> tuple[jax.Array, jax.Array]:
    """One trajectory's V-trace value errors and policy advantages (Espeholt et al., 2018, section 4).

    Args:
        v_tm1: The value before each step, `[time]`.
        v_t: The value after each step, `[time]`.
        r_t: Rewards, `[time]`.
        discount_t: Discounts, `[time]`.
        rho_tm1: The learner's probability of each action over the actor's, `[time]`.
        mask: True on real steps and false on padding, `[time]`.
        lambda_: Shortens the traces, as λ does in TD(λ).
        max_rho: The limit on the importance ratio ρ. That on the trace coefficient c is always 1.

    Returns:
        The errors and the advantages, each `[time]` and 0 on padding. Only the errors' `v_tm1` has a gradient.
    """
    chex.assert_equal_shape([v_tm1, v_t, r_t, discount_t, rho_tm1, mask])
    rho = jnp.minimum(max_rho, rho_tm1)
    c = lambda_ * jnp.minimum(1.0, rho_tm1)
    deltas = jnp.where(mask, rho * (r_t + discount_t * v_t - v_tm1), 0.0)

    def backwards(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        delta, decay = step
        return delta + decay * later, later

    decays = jnp.where(mask, discount_t * c, 0.0)
    _, next_errors = jax.lax.scan(backwards, jnp.zeros(()), (deltas, decays), reverse=True)
    targets = jax.lax.stop_gradient(v_tm1 + deltas + decays * next_errors)
    advantages = rho * (r_t + discount_t * (v_t + lambda_ * next_errors) - v_tm1)
    return jnp.where(mask, targets - v_tm1, 0.0), jax.lax.stop_gradient(jnp.where(mask, advantages, 0.0))
