"""PPO's advantages, minibatches and loss over its network."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from acmekit import losses
from acmekit.builders.ppo.config import PPOConfig
from acmekit.errors import UsageError
from acmekit.learners import Minibatches, shuffled_epochs
from acmekit.networks import SequenceNetworks, StepInputs, action_mask, mask_logits
from acmekit.networks.distributions import from_logits
from acmekit.networks.state import new_state
from acmekit.settings import spelled
from acmekit.specs import EnvironmentSpec
from acmekit.types import CORE_STATE, TYPICAL_REWARD, Batch, LossOutput, Nest, Parameters, Unroll

RETURN_STATISTICS = "return_statistics"
"""The part that holds the number of rollouts so far, and the recent mean and variance of their returns."""
FIRST_RETURN_STATISTICS = np.array([0, 0, 1], np.float32)

_NEWEST_ROLLOUTS_SHARE = 0.05
# Normalised rewards are about 1, so returns that vary less than this are noise, as before a task's first reward.
_LEAST_RETURN_DEVIATION = 0.1
# A larger one is learned from in full, but would drown all other returns if it counted in their statistics.
_LARGEST_USUAL_REWARD = 20.0
# An action can become far likelier than it was, and exp would overflow.
_LARGEST_LOG_RATIO = 20.0


class Example(NamedTuple):
    """What the loss learns from: some consecutive steps, or just one for a feed-forward network.

    Attributes:
        inputs: What the actor's network saw, `[time, ...]`.
        first: True where an episode starts, `[time]`.
        memory: The actor's memory before the first of these steps.
        sample: The actions, before any clipping to a Box.
        log_prob: The log-probability with which each was taken.
        advantage: Its advantage.
        target: What the network's value should be.
        mask: True on real steps.
    """

    inputs: StepInputs
    first: jax.Array
    memory: Nest
    sample: jax.Array
    log_prob: jax.Array
    advantage: jax.Array
    target: jax.Array
    mask: jax.Array


class ProximalLoss:
    """PPO's loss (Schulman et al., 2017), and the examples that it makes of a rollout.

    Args:
        networks: The network, whose weights are the part "network" and whose outputs are the logits and the value.
        config: PPO's settings.
        spec: The environment's spec, whose actions decide the kind of distribution.
    """

    def __init__(self, networks: SequenceNetworks, config: PPOConfig, spec: EnvironmentSpec) -> None:
        self._networks = networks
        self._config = config
        self._action_spec = spec.actions
        self._length = min(config.sequence_length, config.unroll_length) if networks.is_recurrent else 1
        if config.unroll_length % self._length:
            raise UsageError(
                f"unroll_length ({config.unroll_length:,}) is no multiple of sequence_length ({self._length:,}).\n"
                f"Change {spelled('unroll_length')} or {spelled('sequence_length')}."
            )

    def minibatches(self, parameters: Parameters, unrolls: Unroll, key: jax.Array) -> Minibatches:
        """The examples in a rollout, `[unroll, time, ...]`, and those that each update of each epoch takes."""
        config, mask = self._config, unrolls.mask
        *outputs, log_prob = jax.lax.map(functools.partial(self._evaluated, parameters.online["network"]), unrolls)
        # The first rollout was made before there were statistics of the observations, and so by another policy.
        log_prob = jnp.where(parameters.updates == 0, log_prob, unrolls.extras["log_prob"])
        scale = parameters.statistics.get(RETURN_STATISTICS)
        v_tm1, v_t = (as_returns(scale, each) for each in outputs)
        goes_on = mask & ~unrolls.last
        estimate = functools.partial(losses.ppo.advantages, lambda_=config.gae_lambda)
        discounts = config.discount * unrolls.discount
        advantages = jax.vmap(estimate)(v_tm1, v_t, unrolls.reward, discounts, goes_on)
        returns = v_tm1 + advantages

        statistics = {}
        if scale is not None:
            usual_rewards = jnp.clip(unrolls.reward, -_LARGEST_USUAL_REWARD, _LARGEST_USUAL_REWARD)
            usual_returns = v_tm1 + jax.vmap(estimate)(v_tm1, v_t, usual_rewards, discounts, goes_on)
            statistics[RETURN_STATISTICS] = scale = _with_returns(scale, usual_returns, mask, parameters.updates)
        if TYPICAL_REWARD in parameters.statistics:
            statistics[TYPICAL_REWARD] = jnp.nan_to_num(jnp.nanmedian(jnp.where(goes_on, unrolls.reward, jnp.nan)[0]))
        mean, variance = _moments(advantages, mask)
        metrics = {
            "explained_variance": 1 - variance / (_moments(returns, mask)[1] + 1e-8),
            "policy_lag": losses.masked_mean(parameters.updates - unrolls.extras["learner_steps"], mask),
        }
        if config.normalise_advantages:
            advantages = (advantages - mean) / (jnp.sqrt(variance) + 1e-8)

        examples = self._examples(unrolls, log_prob, advantages, _as_outputs(scale, returns), goes_on)
        rows = shuffled_epochs(key, len(examples.mask), max(1, config.batch_size // self._length), config.num_epochs)
        return Minibatches(examples, rows, statistics, metrics)

    def _inputs(self, steps: Unroll) -> tuple[StepInputs, Nest]:
        """What the actor's network saw at each step, and its memory before that."""
        if not self._networks.is_recurrent:
            return StepInputs(steps.observation, steps.action, steps.reward, steps.mask).without_history(), ()
        state = steps.extras[CORE_STATE]
        return StepInputs(steps.observation, state["action"], state["reward"], steps.mask), state["memory"]

    def _evaluated(self, params: Nest, unroll: Unroll) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The values before and after each step, and its action's log-probability.

        Each step is a sequence of two, from its stored memory.
        """
        before, memory = self._inputs(unroll)
        after = StepInputs(unroll.next_observation, unroll.action, unroll.reward, unroll.mask)
        if not self._networks.is_recurrent:
            after = after.without_history()
        both = jax.tree.map(lambda *leaves: jnp.stack(leaves), before, after)
        (logits, values), _ = self._networks.unroll.apply(params, both, memory)
        policy = from_logits(self._action_spec, mask_logits(logits[0], action_mask(unroll.observation)))
        return values[0], values[1], policy.log_prob(_sample_of(unroll))

    def _examples(
        self, unrolls: Unroll, log_prob: jax.Array, advantages: jax.Array, targets: jax.Array, goes_on: jax.Array
    ) -> Example:
        inputs, memory = self._inputs(unrolls)
        first = jnp.pad(~goes_on[:, :-1], [(0, 0), (1, 0)])
        steps = Example(inputs, first, memory, _sample_of(unrolls), log_prob, advantages, targets, unrolls.mask)
        examples = jax.tree.map(lambda leaf: leaf.reshape(-1, self._length, *leaf.shape[2:]), steps)
        return examples._replace(memory=jax.tree.map(lambda leaf: leaf[:, 0], examples.memory))

    def loss(self, parameters: Parameters, batch: Batch, key: jax.Array) -> LossOutput:
        """The clipped objective and the values' squared error, less an entropy bonus, over `Example` items."""
        config = self._config
        steps = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), batch.data._replace(memory=()))
        (logits, values), with_new_state = self._networks.train_across_episodes(
            parameters.online["network"], key, steps.inputs, batch.data.memory, steps.first
        )
        policy = from_logits(self._action_spec, mask_logits(logits, action_mask(steps.inputs.observation)))
        log_ratio = jnp.where(steps.mask, policy.log_prob(steps.sample) - steps.log_prob, 0.0)
        log_ratio = jnp.minimum(log_ratio, _LARGEST_LOG_RATIO)
        ratio = jnp.exp(log_ratio)

        mean = functools.partial(losses.masked_mean, mask=steps.mask)
        metrics = {
            "policy_loss": mean(losses.ppo.clipped_losses(ratio, steps.advantage, config.clip_range)),
            "value_loss": mean((values - steps.target) ** 2),
            "entropy": mean(policy.entropy()),
            "approximate_kl": mean(ratio - 1 - log_ratio),
            "clipped_share": mean(jnp.abs(ratio - 1) > config.clip_range),
        }
        total = metrics["policy_loss"] + config.baseline_cost * metrics["value_loss"]
        total -= config.entropy_cost * metrics["entropy"]
        return LossOutput(total, metrics, statistics=new_state("network", with_new_state))


def _sample_of(steps: Unroll) -> jax.Array:
    """The actions as the policy drew them, before any clipping to a Box."""
    return steps.extras.get("unclipped_action", steps.action)


def _moments(values: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    mean = losses.masked_mean(values, mask)
    return mean, losses.masked_mean((values - mean) ** 2, mask)


def _with_returns(statistics: jax.Array, returns: jax.Array, mask: jax.Array, updates: jax.Array) -> jax.Array:
    """The statistics once they have taken in a rollout. A run's first replaces any that --init-from brought."""
    count, mean, variance = statistics
    count = jnp.where(updates == 0, 1, count + 1)
    new_mean, new_variance = _moments(returns, mask)
    share = jnp.maximum(1 / count, _NEWEST_ROLLOUTS_SHARE)
    shift = new_mean - mean
    variance = (1 - share) * (variance + share * shift**2) + share * new_variance
    return jnp.stack([count, mean + share * shift, variance])


def _mean_and_deviation(statistics: jax.Array | None) -> tuple[jax.Array | float, jax.Array | float]:
    if statistics is None:
        return 0.0, 1.0
    _, mean, variance = statistics
    return mean, jnp.maximum(jnp.sqrt(variance), _LEAST_RETURN_DEVIATION)


def as_returns(statistics: jax.Array | None, outputs: jax.Array) -> jax.Array:
    """The network predicts returns in deviations from their mean, so that its loss has one size on every task."""
    mean, deviation = _mean_and_deviation(statistics)
    return mean + deviation * outputs


def _as_outputs(statistics: jax.Array | None, returns: jax.Array) -> jax.Array:
    mean, deviation = _mean_and_deviation(statistics)
    return (returns - mean) / deviation
