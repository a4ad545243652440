"""A policy: pure batched functions over explicit state, and the spec of what they record."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from acmekit.types import Nest, where_rows


class PolicyInput(NamedTuple):
    """What a policy may see. The first three have one row per environment."""

    observation: Nest
    reward: jax.Array
    """The reward that came with this observation; 0 at an episode's start."""
    rank: jax.Array
    """The environment's place among those of all actors, from 0 to 1."""
    actor_steps: jax.Array
    """The whole run's environment steps, as float32."""
    learner_steps: jax.Array
    """The gradient updates behind these weights, as float32."""


class PolicyOutput(NamedTuple):
    """What a policy's step gives. Every leaf has one row per environment."""

    action: Nest
    state: Nest = ()
    extras: Nest = ()
    """Passed to the adder. It must match the policy's `extras_spec`."""


@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """A way of acting, as pure batched functions over explicit state. `Actor` runs it."""

    step: Callable[[Nest, Nest, PolicyInput, jax.Array], PolicyOutput]
    """`(params, state, inputs, key)`. `params` maps the name of each part that acts to its weights."""
    initial_state: Nest = ()
    """One environment's state at the start of an episode."""
    extras_spec: Nest = ()
    """One step's extras. Table signatures take it from here."""
    priorities: Callable[[Nest, Nest], jax.Array] | None = None
    """`(params, items)`: first priorities, computed by the actor."""
    imputes_reward: bool = False
    """Whether `step` takes a NaN reward to mean that its caller does not know it."""

    @functools.cached_property
    def compiled_step(
        self,
    ) -> Callable[[Nest, Nest, jax.Array, jax.Array | np.ndarray, PolicyInput], tuple[PolicyOutput, jax.Array]]:
        """`step` compiled, as `(params, state, key, first, inputs) -> (output, next key)`.

        The state and the reward start afresh in the environments where `first` is true.
        """

        def step(
            params: Nest, state: Nest, key: jax.Array, first: jax.Array, inputs: PolicyInput
        ) -> tuple[PolicyOutput, jax.Array]:
            state = jax.tree.map(lambda new, old: where_rows(first, new, old), self.initial_state, state)
            key, subkey = jax.random.split(key)
            inputs = inputs._replace(reward=where_rows(first, 0.0, inputs.reward))
            return self.step(params, state, inputs, subkey), key

        return jax.jit(step)

    @functools.cached_property
    def compiled_priorities(self) -> Callable[[Nest, Nest], jax.Array] | None:
        """`priorities` compiled, or None for a policy that computes none."""
        return jax.jit(self.priorities) if self.priorities else None
