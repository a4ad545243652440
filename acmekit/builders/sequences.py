"""What the agents with a network over time share: R2D2, IMPALA and PPO."""

import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from acmekit import specs
from acmekit.actors import Policy, PolicyInput, sequence_policy
from acmekit.compiling import call_once
from acmekit.errors import UsageError
from acmekit.learners import Part
from acmekit.networks import SequenceNetworks, action_mask, mask_logits, to_bounds
from acmekit.networks.base import require_output
from acmekit.networks.distributions import from_logits, num_logits, parameters_of
from acmekit.specs import EnvironmentSpec
from acmekit.types import TYPICAL_REWARD, Nest

_LogitsAndValue = tuple[jax.Array, jax.Array]


def initial_weights(
    key: jax.Array, networks: SequenceNetworks, spec: EnvironmentSpec, output_shapes: list[tuple[int, ...]]
) -> Nest:
    """A sequence network's first weights, once the shapes of its outputs have been checked.

    Args:
        key: The random key of the initialisation.
        networks: The network and its initial memory.
        spec: The environment's spec.
        output_shapes: The shape of each output, for one step of one environment.
    """
    if not isinstance(networks, SequenceNetworks):
        raise UsageError(f"the networks must be an acmekit.networks.SequenceNetworks, not {networks!r:.80}.")
    inputs, memory = networks.example(spec)
    expected = [(1, 2, *shape) for shape in output_shapes] + [leaf.shape for leaf in jax.tree.leaves(memory)]
    require_output(networks.unroll, "unroll", expected, inputs, memory)
    return call_once(networks.unroll.init, key, inputs, memory)


def typical_reward_part(networks: SequenceNetworks) -> dict[str, Part]:
    """The part that holds the typical reward, by name. A feed-forward network needs none.

    A recurrent policy sees the previous reward. The typical one stands in when a loaded policy is given none.
    """
    return {TYPICAL_REWARD: Part(np.float32(0), acts=True)} if networks.is_recurrent else {}


def actor_critic_policy(
    networks: SequenceNetworks,
    spec: EnvironmentSpec,
    evaluation: bool,
    records: Literal["logits", "log_prob"],
    value_in_own_units: Callable[[Nest, jax.Array], jax.Array | None],
) -> Policy:
    """The policy of a network that gives logits and a value, and whose weights are the part "network".

    Args:
        networks: The network and its initial memory.
        spec: The environment's spec, whose actions decide the kind of distribution.
        evaluation: Whether to take the distribution's mode, and not a sample.
        records: The extra from which the loss takes the behaviour policy's probabilities.
        value_in_own_units: Given the weights and the network's value, returns the value that a loaded policy shows.

    Returns:
        The policy. Its other extras are "learner_steps" and, for a Box, "unclipped_action".
    """
    actions = spec.actions
    is_box = specs.action_kind(actions) == "Box"

    def choose(outputs: _LogitsAndValue, inputs: PolicyInput, key: jax.Array) -> tuple[jax.Array, dict[str, Nest]]:
        logits = mask_logits(outputs[0], action_mask(inputs.observation))
        distribution = from_logits(actions, logits)
        sample = distribution.mode() if evaluation else distribution.sample(key)
        extras = {
            records: logits if records == "logits" else distribution.log_prob(sample),
            "learner_steps": jnp.full(len(sample), inputs.learner_steps),
        }
        if is_box:
            return to_bounds(actions, sample), extras | {"unclipped_action": sample}
        return sample, extras

    def named_outputs(params: Nest, outputs: _LogitsAndValue, inputs: PolicyInput) -> dict[str, Nest]:
        named = parameters_of(actions, mask_logits(outputs[0], action_mask(inputs.observation)))
        value = value_in_own_units(params, outputs[1])
        return named if value is None else named | {"value": value}

    shapes = {records: (num_logits(actions),) if records == "logits" else (), "learner_steps": ()}
    if is_box:
        shapes["unclipped_action"] = (math.prod(actions.shape),)
    extras_spec = {name: specs.Array(shape, np.float32) for name, shape in shapes.items()}
    return sequence_policy(networks, spec, "network", choose, extras_spec, explores=not evaluation, show=named_outputs)
