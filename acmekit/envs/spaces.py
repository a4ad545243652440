"""An environment's own spaces, and the conversion to and from the arrays that agents see.

Agents see float32, int32 and one-byte integers, with categories counted from zero.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

import gymnasium
import jax
import numpy as np
import numpy.typing as npt

from acmekit import specs, trees
from acmekit.errors import RunError, UsageError
from acmekit.trees import Nest

AgentId = str | int
"""The name of an agent in a multi-agent environment."""

_ONE_BYTE_DTYPES: dict[str, type[np.generic]] = {"uint8": np.uint8, "int8": np.int8, "bool": np.int8}
_ONE_BYTE_BOUNDS = {"uint8": (0, 255), "int8": (-128, 127), "bool": (0, 1)}


@dataclasses.dataclass(frozen=True)
class _Leaf:
    """One array of a space, in plain values so that it can be written as JSON.

    Attributes:
        kind: "Box", "Discrete" or "MultiDiscrete".
        shape: The array's shape.
        dtype: The name of the environment's own dtype.
        low: The lowest value, for all elements or for each. Where one is infinite, they are held as text.
        high: The highest value, inclusive, in the same form.
    """

    kind: str
    shape: list[int]
    dtype: str
    low: npt.ArrayLike
    high: npt.ArrayLike

    def spec(self) -> specs.Array:
        """The spec of this array as agents see it."""
        low = np.array(self.low, float)
        high = np.array(self.high, float)
        if self.kind == "Discrete":
            return specs.DiscreteArray(int(high - low) + 1, np.int32)
        if self.kind == "MultiDiscrete":
            return specs.MultiDiscreteArray(np.broadcast_to(high - low + 1, self.shape))
        dtype = self.agent_dtype()
        if dtype == np.int32:
            limits = np.iinfo(np.int32)
            low = np.clip(low, limits.min, limits.max)
            high = np.clip(high, limits.min, limits.max)
        with np.errstate(over="ignore"):
            return specs.BoundedArray(self.shape, dtype, low.astype(dtype), high.astype(dtype))

    def agent_dtype(self) -> type[np.generic]:
        """The dtype in which agents see this array. One-byte values, such as pixels, stay one byte wide."""
        if self.kind != "Box":
            return np.int32
        if "float" in self.dtype:
            return np.float32
        return _ONE_BYTE_DTYPES.get(self.dtype, np.int32)

    def encode(self, value: npt.ArrayLike, name: str, leading: tuple[int, ...]) -> np.ndarray:
        """A checked copy of the environment's value, in the agents' dtype and with categories counted from zero."""
        try:
            array: np.ndarray = np.array(value, self.agent_dtype())  # A copy: environments reuse their buffers.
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
            bounds = f"{self.low!s} to {self.high!s}"
            raise RunError(f"the environment's {name} is {value!s}, outside its space ({bounds}).")
        return np.asarray(array - self.low, np.int32)

    def decode(self, value: npt.ArrayLike) -> np.ndarray | int:
        """An agent's value in the environment's own dtype and numbering. A single category becomes an `int`."""
        if self.kind == "Box":
            array = np.array(value, self.dtype)
            if self.dtype == "float64":  # A bound rounded to float32 can lie outside the space.
                return np.clip(array, np.array(self.low, float), np.array(self.high, float))
            return array
        array = np.array(np.add(value, self.low), self.dtype)
        if self.kind == "Discrete" and array.ndim == 0:
            return array.item()
        return array


def _leaf(
    kind: str, shape: Iterable[int], dtype: npt.DTypeLike | None, low: npt.ArrayLike, high: npt.ArrayLike
) -> _Leaf:
    def plain(bound: npt.ArrayLike) -> npt.ArrayLike:
        array = np.asarray(bound).astype(float if kind == "Box" else int)
        if array.size and (array == array.flat[0]).all():
            array = np.asarray(array.flat[0])
        if np.isfinite(array).all():
            return array.tolist()
        return array.astype(str).tolist()  # JSON has no infinity, and NumPy reads it back from text.

    return _Leaf(kind, [int(size) for size in shape], np.dtype(dtype).name, plain(low), plain(high))


def _leaf_of_spec(spec: specs.Array, is_action: bool) -> _Leaf:
    kind = specs.action_kind(spec)
    if getattr(spec, "minimum", None) is None:
        low, high = _ONE_BYTE_BOUNDS.get(spec.dtype.name, (-np.inf, np.inf))
    else:
        low, high = spec.minimum, spec.maximum
        if is_action and kind == "integer Box":  # dm_env's other way to write a choice.
            kind = "MultiDiscrete" if spec.shape else "Discrete"
    if kind == "integer Box":
        kind = "Box"
    return _leaf(kind, spec.shape, spec.dtype, low, high)


def _leaves_of(space: object, is_action: bool) -> Nest:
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
        return _leaf_of_spec(space, is_action)
    raise UsageError(
        f"the space {space!r:.80} is not supported.\n"
        "Wrap the environment so that it uses Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple spaces."
    )


def _convert(leaves: Nest, value: Nest, name: str, convert: Callable[[_Leaf, npt.ArrayLike, str], object]) -> Nest:
    """Calls `convert(leaf, array, path)` on each array of `value`, which must have the structure of `leaves`."""
    if isinstance(leaves, _Leaf):
        return convert(leaves, value, name)
    keys = list(leaves) if isinstance(leaves, dict) else range(len(leaves))
    try:
        children = [value[key] for key in keys]
    except (KeyError, IndexError, TypeError):
        raise RunError(f"the environment's {name} is {value!r:.80}, but its space has {list(keys)}.") from None
    parts = {}
    for key, child in zip(keys, children, strict=True):
        parts[key] = _convert(leaves[key], child, f"{name}/{key}", convert)
    return parts if isinstance(leaves, dict) else tuple(parts.values())


@dataclasses.dataclass(frozen=True)
class Space:
    """An observation or action space, which converts values between the environment's form and the agents'.

    Attributes:
        leaves: A description of each array, nested in dictionaries and tuples as the space's values are.
    """

    leaves: Nest

    @classmethod
    def of(cls, space: object, is_action: bool = False) -> "Space":
        """Describes a Gymnasium space or a nest of dm_env specs, and refuses anything else.

        With `is_action`, a `MultiBinary` space and a bounded integer spec count as categories, not as numbers.
        """
        return cls(_leaves_of(space, is_action))

    def spec(self) -> Nest:
        """The specs of the arrays that agents see."""
        return jax.tree.map(_Leaf.spec, self.leaves)

    def encode(self, value: Nest, leading: tuple[int, ...] = (), name: str = "observation") -> Nest:
        """A checked copy of the environment's value, as agents see it.

        Args:
            value: A value of this space, or a batch of them.
            leading: The batch's axes, which come before each array's own shape.
            name: What an error message calls the value.
        """
        return _convert(self.leaves, value, name, lambda leaf, child, path: leaf.encode(child, path, leading))

    def decode(self, value: Nest) -> Nest:
        """An agent's action, or a batch of them, as the environment takes it."""
        return _convert(self.leaves, value, "action", lambda leaf, child, _: leaf.decode(child))

    def to_json(self) -> trees.JsonNode:
        """The space as values that `json.dumps` can write."""
        return trees.to_json(self.leaves, dataclasses.asdict)

    @classmethod
    def from_json(cls, node: trees.JsonNode) -> "Space":
        """The space that `to_json` described."""
        return cls(trees.from_json(node, lambda fields: _Leaf(**fields)))


@dataclasses.dataclass(frozen=True)
class Spaces:
    """An environment's observation and action spaces, which are all that a policy must know of it."""

    observation: Space
    action: Space

    @property
    def agents(self) -> list[AgentId]:
        """The agents of a multi-agent environment, in the order of its rewards. Empty for a single agent."""
        return []

    def encode_observation(self, observation: Nest) -> Nest:
        """The environment's observation, as a policy sees it."""
        return self.observation.encode(observation)

    def decode_action(self, action: Nest, observation: Nest) -> Nest:
        """A policy's action, as the environment takes it. Only with several agents does `observation` matter."""
        return self.action.decode(action)

    def environment_spec(self) -> specs.EnvironmentSpec:
        """The specs of observations, actions, rewards and discounts, as agents see them."""
        reward = specs.Array((), np.float32)
        discount = specs.BoundedArray((), np.float32, 0, 1)
        return specs.EnvironmentSpec(self.observation.spec(), self.action.spec(), reward, discount)

    def to_json(self) -> dict[str, object]:
        """The spaces as values that `json.dumps` can write, and `multi_agent.spaces_from_json` reads back."""
        return {"observation": self.observation.to_json(), "action": self.action.to_json()}
