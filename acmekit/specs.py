"""Questions about specs, and the one kind of spec that dm_env lacks."""

from typing import Any, NamedTuple

import jax
import numpy as np
from acme.specs import Array, BoundedArray, DiscreteArray, EnvironmentSpec

from acmekit.errors import UsageError
from acmekit.trees import Nest, named_leaves

__all__ = [
    "Array",
    "BoundedArray",
    "DiscreteArray",
    "EnvironmentSpec",
    "MultiDiscreteArray",
    "action_kind",
    "groups",
    "require_finite_bounds",
    "zeros",
]

# Libraries write float32's maximum, or a round number near it, where they mean "no bound".
_NO_BOUND = 1e30

MULTI_AGENT = "multi-agent"
ABSENT, LEAVING, ACTING = range(3)
"""An agent's `presence`. One that is leaving has met its time limit: it has an observation, but will not act."""


class MultiDiscreteArray(BoundedArray):
    """An array of categories, each counted from zero."""

    def __init__(self, num_values: Any, name: str | None = None) -> None:
        self.num_values = np.asarray(num_values, np.int32)
        super().__init__(self.num_values.shape, np.int32, 0, self.num_values - 1, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return MultiDiscreteArray, (self.num_values, self.name)


def action_kind(spec: Nest) -> str:
    """`Discrete`, `MultiDiscrete`, `Box`, `integer Box` or `nested`."""
    if isinstance(spec, DiscreteArray):
        return "Discrete"
    if isinstance(spec, MultiDiscreteArray):
        return "MultiDiscrete"
    if isinstance(spec, Array):
        return "Box" if np.issubdtype(spec.dtype, np.floating) else "integer Box"
    return "nested"


def bounds(spec: Array) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest value of each element; infinite where the spec gives none."""
    low, high = getattr(spec, "minimum", -np.inf), getattr(spec, "maximum", np.inf)
    return np.broadcast_to(low, spec.shape).astype(np.float32), np.broadcast_to(high, spec.shape).astype(np.float32)


def require_finite_bounds(spec: Array) -> None:
    low, high = bounds(spec)
    if not (np.all(np.abs(low) < _NO_BOUND) and np.all(np.abs(high) < _NO_BOUND)):
        raise UsageError(
            f"the action space is unbounded (from {low.min():g} to {high.max():g}), and the policy is scaled to it.\n"
            "Give it the range that the task really uses, not merely a large one. In your factory, for example:\n"
            "env.action_space = gymnasium.spaces.Box(-1.0, 1.0, env.action_space.shape)"
        )


def zeros(spec: Nest, *leading: int) -> Nest:
    """Zeros that match a nest of specs, with the given leading axes."""
    return jax.tree.map(lambda leaf: np.zeros((*leading, *leaf.shape), leaf.dtype), spec)


def require_same(spec: EnvironmentSpec, expected: EnvironmentSpec, what: str) -> None:
    """Refuses an environment whose fields, shapes or numbers of categories are not those of a run."""
    found, wanted = in_words(spec), in_words(expected)
    for name in found | wanted:
        if found.get(name) != wanted.get(name):
            raise UsageError(
                f"{what} does not match the run: its {name} are {found.get(name, 'absent')}, "
                f"not {wanted.get(name, 'absent')}.\nUse an environment with the same spaces."
            )


def in_words(spec: Nest) -> dict[str, str]:
    return {
        name: f"choices among {leaf.num_values}" if hasattr(leaf, "num_values") else f"{leaf.dtype}{list(leaf.shape)}"
        for name, leaf in named_leaves(spec).items()
    }


class Group(NamedTuple):
    """Like agents of a multi-agent environment: where they are among its slots, and the specs of one of them."""

    slots: slice
    observation: Nest
    action: Nest

    @property
    def size(self) -> int:
        return self.slots.stop - self.slots.start

    @property
    def is_discrete(self) -> bool:
        return isinstance(self.action, DiscreteArray)


def groups(spec: EnvironmentSpec) -> dict[str, Group]:
    found, start = {}, 0
    for name in sorted(spec.actions):
        size = jax.tree.leaves(spec.actions[name])[0].shape[0]
        members = jax.tree.map(_member, (spec.observations["agents"][name], spec.actions[name]))
        found[name], start = Group(slice(start, start + size), *members), start + size
    return found


def stacked(spec: Nest, size: int) -> Nest:
    """The spec of a group of this size."""

    def stack(leaf: Array) -> Array:
        shape = (size, *leaf.shape)
        if hasattr(leaf, "num_values"):
            return MultiDiscreteArray(np.broadcast_to(leaf.num_values, shape))
        return BoundedArray(shape, leaf.dtype, leaf.minimum, leaf.maximum)

    return jax.tree.map(stack, spec)


def _member(leaf: Array) -> Array:
    if isinstance(leaf, MultiDiscreteArray):
        return MultiDiscreteArray(leaf.num_values[0]) if leaf.shape[1:] else DiscreteArray(int(leaf.num_values[0]))
    return BoundedArray(leaf.shape[1:], leaf.dtype, leaf.minimum, leaf.maximum)
