"""Nests of arrays as safetensors bytes. Nothing here pickles."""

import itertools
import json
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from acmekit import trees
from acmekit.errors import UsageError
from acmekit.trees import Nest

_STRUCTURE = "__structure__"


def pack(nest: Nest) -> bytes:
    """The leaves by path, for `unpack_into`."""
    return safetensors.numpy.save({name: as_array(name, leaf) for name, leaf in trees.named_leaves(nest).items()})


def unpack_into(template: Nest, content: bytes) -> Nest:
    """A nest with the structure and types of `template` and the values of `content`."""
    saved, wanted = safetensors.numpy.load(content), trees.named_leaves(template)
    roots = {name.split("/")[0] for name in wanted}
    found = {name: leaf.shape for name, leaf in saved.items() if name.split("/")[0] in roots}
    needed = {name: as_array(name, leaf).shape for name, leaf in wanted.items()}
    for name in itertools.chain(needed, found):
        if found.get(name) != needed.get(name):
            raise UsageError(
                f"{name} is {found.get(name, 'absent')} in the checkpoint but {needed.get(name, 'absent')} in the "
                "learner.\nUse the networks and optimiser settings that the checkpoint was trained with."
            )
    return jax.tree.unflatten(jax.tree.structure(template), [_like(old, saved[name]) for name, old in wanted.items()])


def pack_with_structure(nest: Nest, note: Any = None) -> bytes:
    """The leaves, with their structure and a note as JSON, for a reader that has no template."""
    arrays: dict[str, np.ndarray] = {}
    paths = iter(trees.named_leaves(nest))

    def store(leaf: Any) -> str:
        name = next(paths, "")
        name = f"{name}#{len(arrays)}" if name in arrays else name
        arrays[name] = as_array(name, leaf)
        return name

    description = json.dumps({"structure": trees.to_json(nest, store), "note": note})
    return safetensors.numpy.save(arrays | {_STRUCTURE: np.frombuffer(description.encode(), np.uint8)})


def unpack_with_structure(content: bytes) -> tuple[Nest, Any]:
    arrays = safetensors.numpy.load(content)
    description = json.loads(arrays[_STRUCTURE].tobytes())
    return trees.from_json(description["structure"], arrays.__getitem__), description["note"]


def first_not_finite(nest: Nest) -> str | None:
    """The path of a leaf that holds a NaN."""
    return next((name for name, leaf in trees.named_leaves(nest).items() if np.isnan(as_array(name, leaf)).any()), None)


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def as_array(name: str, leaf: Any) -> np.ndarray:
    array = np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf, order="C")
    if array.dtype.name == "bfloat16":  # Safetensors cannot read it into NumPy, and float32 holds it exactly.
        return array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise UsageError(f"the learner's {name} is a {type(leaf).__name__}, but only arrays and numbers can be saved.")
    return array


def _like(template: Any, array: np.ndarray) -> Any:
    if _is_key(template):
        return jax.random.wrap_key_data(jax.numpy.asarray(array))
    if not hasattr(template, "dtype"):
        return array.item()
    array = array.astype(template.dtype)
    return jax.numpy.asarray(array) if isinstance(template, jax.Array) else array
