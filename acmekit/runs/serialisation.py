"""Serialises pytrees of arrays as safetensors, for checkpoints and for weights that are sent. Nothing is pickled."""

import itertools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors.numpy

from acmekit import trees
from acmekit.errors import UsageError
from acmekit.normalisers import is_normaliser
from acmekit.normalisers.observations import with_joined_statistics
from acmekit.normalisers.rewards import fixed_unit_statistics
from acmekit.trees import Nest
from acmekit.types import BATCH_STATISTICS, OBSERVATION_STATISTICS, REWARD_STATISTICS

_STRUCTURE = "__structure__"


class Deserialised(NamedTuple):
    """A pytree of NumPy arrays, and the JSON note that was stored with it."""

    pytree: Nest
    note: Any


def named_arrays(pytree: Nest) -> dict[str, np.ndarray]:
    """The leaves of a pytree by their paths, as they are stored. One that cannot be stored is refused."""
    return {name: as_array(name, leaf) for name, leaf in trees.named_leaves(pytree).items()}


def serialise(pytree: Nest) -> bytes:
    """The leaves of a pytree, named by their paths, as safetensors bytes that `deserialise_into` reads."""
    return safetensors.numpy.save(named_arrays(pytree))


def deserialise_into(template: Nest, content: bytes) -> Nest:
    """A pytree with the structure and types of `template`, and the values that `serialise` put in `content`.

    Top-level parts of `content` that the template lacks are ignored. Other differences in paths or shapes are refused.
    A dictionary's key may be a path, such as "parameters/online/q", which then counts as such a part.
    """
    wanted = trees.named_leaves(template)
    saved = with_joined_statistics(safetensors.numpy.load(content), wanted)
    saved |= _neutral_state(saved, wanted)
    roots = {name.split("/")[0] for name in wanted} if not isinstance(template, dict) else template
    prefixes = tuple(f"{root}/" for root in roots)
    found = {name: leaf.shape for name, leaf in saved.items() if f"{name}/".startswith(prefixes)}
    needed = {name: as_array(name, leaf).shape for name, leaf in wanted.items()}
    for name in itertools.chain(needed, found):
        keeps_saved_shape = name in found and name in needed and is_normaliser(name)
        if found.get(name) != needed.get(name) and not keeps_saved_shape:
            raise UsageError(
                f"{name} is {found.get(name, 'absent')} in the checkpoint but {needed.get(name, 'absent')} in the "
                "learner.\nUse the networks and optimiser settings that the checkpoint was trained with."
            )
    leaves = [_like(leaf, saved[name]) for name, leaf in wanted.items()]
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


def _neutral_state(saved: Mapping[str, np.ndarray], wanted: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Stand-ins for normalisers' and layers' state that the saved learner lacked, which leave its outputs unchanged."""
    arrays: dict[str, np.ndarray] = {}
    for name, leaf in wanted.items():
        if name not in saved and name.endswith(REWARD_STATISTICS):
            arrays[name] = fixed_unit_statistics()
        elif name not in saved and OBSERVATION_STATISTICS in name:
            arrays[name] = np.zeros((*leaf.shape[:-2], 0), np.float32)
        elif f"/{BATCH_STATISTICS}/" in name and not leaf.size:  # An optimiser has no moments of state.
            arrays[name] = leaf
    return arrays


def serialise_with_structure(pytree: Nest, note: object = None) -> bytes:
    """A pytree as safetensors bytes that also hold its structure, so that reading it needs no template.

    Args:
        pytree: Arrays in dictionaries, tuples, lists and named tuples.
        note: A value that JSON can hold, to be stored beside them.
    """
    arrays: dict[str, np.ndarray] = {}
    paths = iter(trees.named_leaves(pytree))

    def store(leaf: object) -> str:
        name = next(paths, "")
        if name in arrays:  # Two leaves can have the same path, as in {"a/b": x, "a": {"b": y}}.
            name = f"{name}#{len(arrays)}"
        arrays[name] = as_array(name, leaf)
        return name

    description = json.dumps({"structure": trees.to_json(pytree, store), "note": note})
    arrays[_STRUCTURE] = np.frombuffer(description.encode(), np.uint8)
    return safetensors.numpy.save(arrays)


def deserialise_with_structure(content: bytes) -> Deserialised:
    """The pytree and the note that `serialise_with_structure` was given."""
    arrays = safetensors.numpy.load(content)
    description = json.loads(arrays[_STRUCTURE].tobytes())
    pytree = trees.from_json(description["structure"], lambda name: arrays[name])
    return Deserialised(pytree, description["note"])


def first_leaf_with_nan(pytree: Nest) -> str | None:
    """The path of the first leaf that holds a NaN, or None. An infinity does not count."""
    for name, array in named_arrays(pytree).items():
        if np.isnan(array).any():
            return name
    return None


def _is_key(leaf: jax.Array) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def as_array(name: str, leaf: object) -> np.ndarray:
    """A leaf as a NumPy array that safetensors can store. `name` is what the error calls a leaf that is not numeric."""
    if isinstance(leaf, jax.Array) and _is_key(leaf):
        leaf = jax.random.key_data(leaf)
    array = np.asarray(leaf, order="C")
    if array.dtype.name == "bfloat16":  # Safetensors cannot read it into NumPy, and float32 holds it exactly.
        return array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise UsageError(f"the learner's {name} is a {type(leaf).__name__}, but only arrays and numbers can be saved.")
    return array


def _like(template: object, array: np.ndarray) -> jax.Array | np.ndarray | float:
    """A saved array in the type of the leaf `template`: a random key, a Python number, or a JAX or NumPy array."""
    if isinstance(template, jax.Array) and _is_key(template):
        return jax.random.wrap_key_data(jax.numpy.asarray(array))
    if not hasattr(template, "dtype"):
        return array.item()
    array = array.astype(template.dtype)
    return jax.numpy.asarray(array) if isinstance(template, jax.Array) else array
