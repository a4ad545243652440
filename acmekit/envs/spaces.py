"""An environment's own spaces, and the conversion to and from the arrays that agents see.

Agents see float32, int32 and one-byte integers, with categories counted from zero.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import jax
import numpy as np

from acmekit import specs, trees
from acmekit.errors import RunError, UsageError
from acmekit.trees import Nest


@dataclasses.dataclass(frozen=True)
class _Leaf:
    """One array of a space, in plain values so that it can be written as JSON."""

    kind: str
    shape: list[int]
    dtype: str
    low: Any
    high: Any

    def spec(self) -> specs.Array:
        low, high = np.array(self.low, float), np.array(self.high, float)
        if self.kind == "Discrete":
            return specs.DiscreteArray(int(high - low) + 1, np.int32)
        if self.kind == "MultiDiscrete":
            return specs.MultiDiscreteArray(np.broadcast_to(high - low + 1, self.shape))
        dtype = self.agent_dtype()
        if dtype == np.int32:
            low, high = (np.clip(bound, -(2**31), 2**31 - 1) for bound in (low, high))
        with np.errstate(over="ignore"):
            return specs.BoundedArray(self.shape, dtype, low.astype(dtype), high.astype(dtype))

    def agent_dtype(self) -> Any:
        if self.kind != "Box":
            return np.int32
        small = {"uint8": np.uint8, "int8": np.int8, "bool": np.int8}
        return small.get(self.dtype, np.float32 if "float" in self.dtype else np.int32)

    def encode(self, value: Any, name: str, leading: tuple[int, ...]) -> np.ndarray:
        try:
            array = np.array(value, self.agent_dtype())  # A copy: environments reuse their buffers.
        except (TypeError, ValueError, OverflowError):
            raise RunError(f"the environment's {name} is {value!r:.80}, which does not fit its space.") from None
        shape = (*leading, *self.shape)
        if array.shape != shape:
            if array.squeeze().shape != tuple(size for size in shape if size != 1):
                raise RunError(f"the environment's {name} has shape {array.shape}, but its space says {shape}.")
            array = array.reshape(shape)
        if self.kind == "Box":
            return array
        if (array < self.low).any() or (array > self.high).any():
            raise RunError(f"the environment's {name} is {value}, outside its space ({self.low} to {self.high}).")
        return np.asarray(array - self.low, np.int32)

    def decode(self, value: Any) -> Any:
        array = np.array(value if self.kind == "Box" else np.add(value, self.low), self.dtype)
        if self.kind == "Box" and self.dtype == "float64":  # A bound rounded to float32 can lie outside the space.
            array = np.clip(array, np.array(self.low, float), np.array(self.high, float))
        return array.item() if self.kind == "Discrete" and not array.ndim else array


def _leaf(kind: str, shape: Any, dtype: Any, low: Any, high: Any) -> _Leaf:
    def plain(bound: Any) -> Any:
        array = np.asarray(bound).astype(float if kind == "Box" else int)
        if array.size and (array == array.flat[0]).all():
            array = np.asarray(array.flat[0])
        # JSON has no infinity, and NumPy reads it back from text.
        return array.tolist() if np.isfinite(array).all() else array.astype(str).tolist()

    return _Leaf(kind, [int(size) for size in shape], np.dtype(dtype).name, plain(low), plain(high))


def _leaves_of(space: Any, is_action: bool) -> Nest:
    kinds = gymnasium.spaces
    if isinstance(space, Mapping):
        return {key: _leaves_of(child, is_action) for key, child in space.items()}
    if isinstance(space, kinds.Tuple | tuple | list):
        return tuple(_leaves_of(child, is_action) for child in space)
    if isinstance(space, kinds.Discrete):
        return _leaf("Discrete", (), space.dtype, space.start, space.start + space.n - 1)
    if isinstance(space, kinds.MultiDiscrete):
        return _leaf("MultiDiscrete", space.shape, space.dtype, space.start, space.start + space.nvec - 1)
    if isinstance(space, kinds.MultiBinary):
        return _leaf("MultiDiscrete" if is_action else "Box", space.shape, space.dtype, 0, 1)
    if isinstance(space, kinds.Box):
        return _leaf("Box", space.shape, space.dtype, space.low, space.high)
    if isinstance(space, specs.Array) and np.dtype(space.dtype).kind in "biuf":
        kind = specs.action_kind(space)
        low, high = getattr(space, "minimum", None), getattr(space, "maximum", None)
        if low is None:
            low, high = {"uint8": (0, 255), "int8": (-128, 127), "bool": (0, 1)}.get(
                space.dtype.name, (-np.inf, np.inf)
            )
        elif is_action and kind == "integer Box":  # dm_env's other way to write a choice.
            kind = "MultiDiscrete" if space.shape else "Discrete"
        return _leaf(kind if "Discrete" in kind else "Box", space.shape, space.dtype, low, high)
    raise UsageError(
        f"the space {space!r:.80} is not supported.\n"
        "Wrap the environment so that it uses Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple spaces."
    )


def _convert(leaves: Nest, value: Any, name: str, convert: Callable[[_Leaf, Any, str], Any]) -> Any:
    if isinstance(leaves, _Leaf):
        return convert(leaves, value, name)
    keys = list(leaves) if isinstance(leaves, dict) else range(len(leaves))
    try:
        children = [value[key] for key in keys]
    except (KeyError, IndexError, TypeError):
        raise RunError(f"the environment's {name} is {value!r:.80}, but its space has {list(keys)}.") from None
    parts = [_convert(leaves[key], child, f"{name}/{key}", convert) for key, child in zip(keys, children, strict=True)]
    return dict(zip(keys, parts, strict=True)) if isinstance(leaves, dict) else tuple(parts)


@dataclasses.dataclass(frozen=True)
class Space:
    """A Gymnasium space or a nest of dm_env specs."""

    leaves: Nest

    @classmethod
    def of(cls, space: Any, is_action: bool = False) -> "Space":
        return cls(_leaves_of(space, is_action))

    def spec(self) -> Nest:
        return jax.tree.map(_Leaf.spec, self.leaves)

    def encode(self, value: Any, leading: tuple[int, ...] = (), name: str = "observation") -> Nest:
        """A checked copy of the environment's value, as agents see it."""
        return _convert(self.leaves, value, name, lambda leaf, child, path: leaf.encode(child, path, leading))

    def decode(self, value: Nest) -> Any:
        """An agent's action, as the environment takes it."""
        return _convert(self.leaves, value, "action", lambda leaf, child, _: leaf.decode(child))

    def to_json(self) -> Any:
        return trees.to_json(self.leaves, dataclasses.asdict)

    @classmethod
    def from_json(cls, node: Any) -> "Space":
        return cls(trees.from_json(node, lambda fields: _Leaf(**fields)))


@dataclasses.dataclass(frozen=True)
class Spaces:
    """All that a policy must know of its environment."""

    observation: Space
    action: Space

    @property
    def agents(self) -> list[Any]:
        """The agent in each slot, where there are several."""
        return []

    def encode_observation(self, observation: Any) -> Nest:
        return self.observation.encode(observation)

    def decode_action(self, action: Nest, observation: Any) -> Any:
        return self.action.decode(action)

    def environment_spec(self) -> specs.EnvironmentSpec:
        reward, discount = specs.Array((), np.float32), specs.BoundedArray((), np.float32, 0, 1)
        return specs.EnvironmentSpec(self.observation.spec(), self.action.spec(), reward, discount)

    def to_json(self) -> dict[str, Any]:
        return {"observation": self.observation.to_json(), "action": self.action.to_json()}
