"""A policy: pure batched functions over explicit state, and the spec of what they record."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from acmekit.actors.packing import Packed
from acmekit.compiling import options_for_acting
from acmekit.errors import UsageError
from acmekit.trees import named_leaves
from acmekit.types import ActorContext, Nest, where_rows


class PolicyInput(NamedTuple):
    """What a policy may see. The first three have one row per environment."""

    observation: Nest
    """The observation, as the environment's spec describes it."""
    reward: jax.Array
    """The reward that came with this observation; 0 at an episode's start."""
    rank: jax.Array
    """The environment's place among those of all actors, from 0 to 1. A lone one has 0.5."""
    actor_steps: jax.Array
    """The whole run's environment steps, as float32."""
    learner_steps: jax.Array
    """The gradient updates behind these weights, as float32."""


class PolicyOutput(NamedTuple):
    """What a policy's step gives. Every leaf has one row per environment."""

    action: Nest
    """The action, as the environment's spec describes it."""
    state: Nest = ()
    """What the next step is given as its state."""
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
    outputs: Callable[[Nest, Nest, PolicyInput], dict[str, Nest]] | None = dataclasses.field(default=None, kw_only=True)
    """`(params, state, inputs)`: what a loaded policy shows by name, such as values. Training never calls it."""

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
            state, inputs = restarted(self, state, inputs, first)
            key, subkey = jax.random.split(key)
            return self.step(params, state, inputs, subkey), key

        return jax.jit(step)

    @functools.cached_property
    def compiled_actor_step(self) -> jax.stages.Wrapped:
        """`compiled_step` for a `PolicyCall`, as `(params, state, packed inputs) -> (state, packed outputs)`."""

        def step(params: Nest, state: Nest, packed: Packed) -> tuple[Nest, Packed]:
            key, first, inputs = packed.unpacked()
            output, key = self.compiled_step(params, state, key, first != 0, inputs)
            return output.state, Packed.of((key, output.action, output.extras), jnp)

        return jax.jit(step, **options_for_acting())

    @functools.cached_property
    def compiled_priorities(self) -> Callable[[Nest, Nest], jax.Array] | None:
        """`priorities` compiled, or None for a policy that computes none."""
        return jax.jit(self.priorities, **options_for_acting()) if self.priorities else None


def restarted(policy: Policy, state: Nest, inputs: PolicyInput, first: jax.Array) -> tuple[Nest, PolicyInput]:
    """The state and the inputs, with the initial state and no reward in the environments where `first` is true."""
    state = jax.tree.map(lambda new, old: where_rows(first, new, old), policy.initial_state, state)
    return state, inputs._replace(reward=where_rows(first, 0.0, inputs.reward))


def ranks(context: ActorContext, size: int) -> np.ndarray:
    """`PolicyInput.rank` for each of an actor's `size` environments."""
    index, num_actors, num_envs = context
    # Interleaved, so that each actor has environments from both ends of the range.
    indices = np.arange(size) * num_actors + index
    last_index = num_actors * max(size, num_envs) - 1
    # A lone environment is in the middle, as neither end of a ladder of epsilons learns by itself.
    rank = np.minimum(1, indices / last_index) if last_index else np.full(size, 0.5)
    return rank.astype(np.float32)


def check_extras(extras: Nest, spec: Nest) -> None:
    """Refuses a batch of extras whose names or shapes are not those of the policy's `extras_spec`."""
    given = {name: tuple(leaf.shape[1:]) for name, leaf in named_leaves(extras).items()}
    declared = {name: tuple(leaf.shape) for name, leaf in named_leaves(spec).items()}
    for name in sorted(given.keys() | declared.keys()):
        if given.get(name) != declared.get(name):
            raise UsageError(
                f"the policy's extra {name!r} is {given.get(name, 'absent')} in its output, but "
                f"{declared.get(name, 'absent')} in its extras_spec.\nMake the two agree in make_policy."
            )
