"""Action distributions."""

import math
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from acmekit import specs
from acmekit.errors import UsageError
from acmekit.networks.base import action_mask, check_action_mask
from acmekit.networks.torsos import head

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


class TanhGaussian(NamedTuple):
    """A diagonal Gaussian squashed into ±1. The last axis is the action's."""

    mean: jax.Array
    log_std: jax.Array

    def sample_and_log_prob(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A reparameterised sample and its log-density."""
        noise = jax.random.normal(key, self.mean.shape)
        raw = self.mean + jnp.exp(self.log_std) * noise
        # log(1 − tanh² u), in a form that stays finite where tanh rounds to ±1.
        log_slope = 2 * (math.log(2) - raw - jax.nn.softplus(-2 * raw))
        return jnp.tanh(raw), (-0.5 * noise**2 - self.log_std - _LOG_ROOT_TWO_PI - log_slope).sum(-1)

    def mode(self) -> jax.Array:
        """The squashed mean, which is the action in evaluation."""
        return jnp.tanh(self.mean)


def to_bounds(spec: specs.Array, unit: jax.Array) -> jax.Array:
    """Flat actions in ±1, `[..., size]`, moved into the shape and bounds of the spec."""
    low, high = specs.bounds(spec)
    unit = unit.reshape(*unit.shape[:-1], *spec.shape)
    return jnp.clip(low + (unit + 1) * (high - low) / 2, low, high)


def from_bounds(spec: specs.Array, action: jax.Array) -> jax.Array:
    """Actions in the shape and bounds of the spec, as flat ones in ±1. It is the inverse of `to_bounds`."""
    low, high = specs.bounds(spec)
    unit = (2 * action - low - high) / jnp.where(high > low, high - low, 1.0)
    return unit.reshape(*unit.shape[: unit.ndim - len(spec.shape)], -1)


class Categoricals(NamedTuple):
    """Independent choices, whose logits lie side by side on the last axis."""

    logits: jax.Array
    spec: specs.Array

    def _log_probs(self) -> list[jax.Array]:
        ends = np.cumsum(self.spec.num_values)[:-1]
        return [jax.nn.log_softmax(part) for part in jnp.split(self.logits, ends, axis=-1)]

    def sample(self, key: jax.Array) -> jax.Array:
        """A random category for each choice, in the shape of the spec."""
        return self._replace(logits=self.logits + jax.random.gumbel(key, self.logits.shape)).mode()

    def mode(self) -> jax.Array:
        """The likeliest category of each choice, in the shape of the spec."""
        choices = jnp.stack([jnp.argmax(log_probs, axis=-1) for log_probs in self._log_probs()], axis=-1)
        return choices.reshape(self.logits.shape[:-1] + self.spec.shape).astype(jnp.int32)

    def log_prob(self, sample: jax.Array) -> jax.Array:
        """The log-probability of a sample, summed over its choices."""
        choices = sample.reshape(*self.logits.shape[:-1], -1)
        picked = []
        for index, log_probs in enumerate(self._log_probs()):
            picked.append(log_probs * jax.nn.one_hot(choices[..., index], log_probs.shape[-1]))
        return jnp.concatenate(picked, axis=-1).sum(-1)

    def probabilities(self) -> jax.Array:
        """The probability of each category within its choice, laid out as the logits are."""
        return jnp.exp(jnp.concatenate(self._log_probs(), axis=-1))

    def entropy(self) -> jax.Array:
        """The entropy, summed over the choices."""
        log_probs = jnp.concatenate(self._log_probs(), axis=-1)
        return -jnp.sum(jnp.exp(log_probs) * jnp.maximum(log_probs, -100.0), axis=-1)


class Gaussian(NamedTuple):
    """A diagonal Gaussian. The last axis is the action's."""

    mean: jax.Array
    log_std: jax.Array

    def sample(self, key: jax.Array) -> jax.Array:
        """A reparameterised sample."""
        return self.mean + jnp.exp(self.log_std) * jax.random.normal(key, self.mean.shape)

    def mode(self) -> jax.Array:
        return self.mean

    def log_prob(self, sample: jax.Array) -> jax.Array:
        """The log-density of a sample, summed over the last axis."""
        noise = (sample - self.mean) * jnp.exp(-self.log_std)
        return (-0.5 * noise**2 - self.log_std - _LOG_ROOT_TWO_PI).sum(-1)

    def entropy(self) -> jax.Array:
        """The entropy, summed over the last axis."""
        return (self.log_std + _LOG_ROOT_TWO_PI + 0.5).sum(-1)


def num_logits(spec: specs.Array) -> int:
    """The outputs that `from_logits` needs: one for each category, or two for each element of a Box."""
    return 2 * math.prod(spec.shape) if specs.action_kind(spec) == "Box" else int(np.sum(spec.num_values))


def logits_head(spec: specs.Array, features: jax.Array) -> jax.Array:
    """The output layer for `from_logits`. A Box's logits are means, then log deviations that no input changes."""
    size = num_logits(spec)
    if specs.action_kind(spec) != "Box":
        return head(features, size, "logits")
    mean = head(features, size // 2, "mean")
    log_std = hk.get_parameter("log_std", [size // 2], init=hk.initializers.Constant(-0.5))
    return jnp.concatenate([mean, jnp.broadcast_to(log_std, mean.shape)], axis=-1)


def check_actions(spec: specs.EnvironmentSpec) -> None:
    """Refuses what `from_logits` cannot serve: an `action_mask` that does not fit the actions, or an unbounded Box."""
    if specs.action_kind(spec.actions) != "Box":
        check_action_mask(spec.observations, num_logits(spec.actions))
    elif action_mask(spec.observations) is not None:
        raise UsageError("the observation has an action_mask, but Box actions cannot be masked.\nRename that entry.")
    else:
        specs.require_finite_bounds(spec.actions)


def from_logits(spec: specs.Array, logits: jax.Array) -> Categoricals | Gaussian:
    """The action distribution that a network's outputs, `[..., num_logits(spec)]`, stand for.

    For a Box it is over flat actions whose bounds are ±1, before they are clipped to them.
    """
    if specs.action_kind(spec) != "Box":
        return Categoricals(logits, spec)
    mean, log_std = jnp.split(logits, 2, axis=-1)
    # Squashed into −5 to 1. A clip has no gradient beyond its bounds, so the deviation could never come back.
    return Gaussian(mean, 3 * jnp.tanh((log_std + 2) / 3) - 2)


def parameters_of(spec: specs.Array, logits: jax.Array) -> dict[str, jax.Array]:
    """The distribution of `from_logits` by name: "logits" and "probabilities" or, for a Box, "mean" and "std"."""
    distribution = from_logits(spec, logits)
    if isinstance(distribution, Gaussian):
        return {"mean": distribution.mean, "std": jnp.exp(distribution.log_std)}
    return {"logits": logits, "probabilities": distribution.probabilities()}
