"""The form in which agents take a Haiku network, and legal-action masks."""

import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp

from acmekit import specs
from acmekit.errors import UsageError
from acmekit.types import Nest

# Without Flax, Haiku 0.0.13 lists a stand-in there that raises ImportError at whatever walks `sys.modules`.
if not issubclass(type(sys.modules.get("haiku.experimental.flax", sys)), types.ModuleType):
    del sys.modules["haiku.experimental.flax"]

# Finite, so that a row without a legal action, as in a terminal observation, gives no NaN.
_ILLEGAL = -1e30


class Network(NamedTuple):
    """A network as two pure functions: one that makes its weights, and one that runs it."""

    init: Callable[..., Nest]
    """`(key, *inputs)`"""
    apply: Callable[..., Nest]
    """`(params, *inputs)`"""


def as_network(network: Any) -> Network:
    """A `Network` from a function that calls Haiku modules, or from the result of `hk.transform`.

    It is given observations as the environment gave them, without the action masks that were added beside them.
    """
    if not (hasattr(network, "init") and hasattr(network, "apply")):
        if not callable(network):
            raise UsageError(f"a network must be a function or the result of hk.transform, not {network!r:.80}.")
        network = hk.transform(network)
    if "rng" in inspect.signature(network.apply).parameters:
        network = hk.without_apply_rng(network)
    return Network(_hiding_masks(network.init), _hiding_masks(network.apply))


def _hiding_masks(function: Callable[..., Nest]) -> Callable[..., Nest]:
    @functools.wraps(function)
    def call(*arguments: Nest, **options: object) -> Nest:
        return function(*specs.without_masks(arguments), **options)

    return call


class Networks:
    """Base of a frozen dataclass of networks: turns each field annotated as `Network` into one."""

    def __post_init__(self: Any) -> None:
        for field in dataclasses.fields(self):
            if field.type in (Network, "Network"):
                object.__setattr__(self, field.name, as_network(getattr(self, field.name)))


def require_output(network: Network, name: str, expected: list[tuple[int, ...]], *inputs: Nest) -> None:
    """Refuses a network whose outputs do not have the expected shapes, without running it."""
    outputs = jax.eval_shape(lambda: network.apply(network.init(jax.random.PRNGKey(0), *inputs), *inputs))
    shapes = [leaf.shape for leaf in jax.tree.leaves(outputs)]
    if shapes != expected:
        raise UsageError(
            f"for a batch of 2, the {name} network must give the shapes {expected}, but it gives {shapes}."
        )


def action_mask(observation: Nest) -> jax.Array | None:
    """The observation's `action_mask` entry, or None."""
    return observation.get(specs.MASK) if isinstance(observation, Mapping) else None


def check_action_mask(observation_spec: Nest, num_actions: int) -> None:
    """Refuses an observation spec whose `action_mask` does not have one entry for each action."""
    mask = action_mask(observation_spec)
    if mask is not None and getattr(mask, "shape", None) != (num_actions,):
        raise UsageError(f"the observation's action_mask must have one entry for each of the {num_actions} actions.")


def mask_logits(logits: jax.Array, legal: jax.Array | None) -> jax.Array:
    """The logits, with a very low one wherever `legal` is false. With None, every action is legal."""
    return logits if legal is None else jnp.where(legal, logits, _ILLEGAL)
