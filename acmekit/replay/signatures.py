"""Table signatures: made from specs, and compared with items by name, which Reverb does only by position."""

import dataclasses
from typing import Any

import numpy as np
import tree
from acme.types import Transition

from acmekit import trees
from acmekit.errors import UsageError
from acmekit.replay.backend import has_reverb, load_tensorflow
from acmekit.trees import Nest

# A signature comes back from the server with look-alike named tuples. These are the real ones.
_NAMED_TUPLES: dict[tuple[str, tuple[str, ...]], Any] = {("Transition", Transition._fields): Transition}

Column = tuple[tuple[int | None, ...], np.dtype]


@dataclasses.dataclass(frozen=True)
class FieldSpec:
    """One field of an item. A size of None varies from item to item."""

    shape: tuple[int | None, ...]
    dtype: np.dtype
    name: str | None = None


def signature(spec: Nest) -> Nest:
    """The `tf.TensorSpec`s for a nest of specs or example arrays, as `Table(signature=...)` takes them.

    Where Reverb is not installed they are `FieldSpec`s.
    """
    make = load_tensorflow().TensorSpec if has_reverb() else FieldSpec

    spec = as_arrays(spec, floats=np.float32)

    def remember(node: Any) -> None:
        if isinstance(node, tuple) and hasattr(node, "_fields"):
            _NAMED_TUPLES[type(node).__name__, node._fields] = type(node)

    tree.traverse(remember, spec)
    return tree.unflatten_as(spec, [make(*column, name or None) for name, column in columns(spec).items()])


def as_arrays(item: Nest, declared: Nest = None, floats: Any = np.float64) -> Nest:
    """Turns Python numbers, and lists of them, into arrays, and integers into those `declared`, if they fit."""

    def convert(node: Any) -> Any:
        leaves = tree.flatten(node) if isinstance(node, list) else [node]
        if not (leaves and all(type(leaf) in (bool, int, float) for leaf in leaves)):
            return np.asarray(node) if isinstance(node, np.generic | str | bytes) else None
        array = np.asarray(node)
        return array.astype(floats) if array.dtype == np.float64 else array

    def narrow(path: tuple[Any, ...], leaf: Any) -> Any:
        _, dtype = wanted.get("/".join(map(str, path)), ((), leaf.dtype))
        is_narrower = leaf.dtype != dtype and leaf.dtype.kind in "iu" and dtype.kind in "iu"
        if is_narrower and not np.array_equal(leaf.astype(dtype), leaf):
            raise UsageError(f"{'/'.join(map(str, path))} holds a number that its declared {dtype} cannot.")
        return leaf.astype(dtype) if is_narrower else leaf

    item, wanted = tree.traverse(convert, item), {} if declared is None else columns(declared)
    if wrong := [(path, leaf) for path, leaf in tree.flatten_with_path(item) if not hasattr(leaf, "dtype")]:
        name = "/".join(map(str, wrong[0][0])) or "the item"
        raise UsageError(f"{name} is {wrong[0][1]!r:.60}, but a field must be an array, a number or a spec.")
    return tree.map_structure_with_path(narrow, item) if wanted else item


def with_own_types(decoded: Nest) -> Nest:
    def restore(node: Any) -> Any:
        own = _NAMED_TUPLES.get((type(node).__name__, getattr(node, "_fields", ())))
        return own(*node) if own else None

    return tree.traverse(restore, decoded, top_down=False)


def columns(spec: Nest) -> dict[str, Column]:
    """Each field's shape and dtype by name, in Reverb's order."""
    return {
        "/".join(map(str, path)): (tuple(leaf.shape), np.dtype(getattr(leaf.dtype, "as_numpy_dtype", leaf.dtype)))
        for path, leaf in tree.flatten_with_path(spec)
    }


def check_item(table: str, declared: dict[str, Column], written: dict[str, Column]) -> None:
    """Refuses an item that differs from the signature by more than a harmless cast."""
    if problems := mismatches(declared, written):
        raise UsageError(
            f"the items do not match the signature of table {table!r}: {problems}.\n"
            "Build the signature and the items from the same specs. An actor's outputs go in its policy's extras_spec."
        )


def mismatches(declared: dict[str, Column], written: dict[str, Column]) -> str:
    problems = [f"{name} is written but not declared" for name in written if name not in declared]
    problems += [f"{name} is declared but not written" for name in declared if name not in written]
    if not problems and list(written) != list(declared):
        problems.append(f"the fields are declared in the order {list(declared)} but written as {list(written)}")
    for name in declared.keys() & written.keys():
        (shape, dtype), (actual_shape, actual_dtype) = declared[name], written[name]
        sizes_fit = all(size in (None, actual) for size, actual in zip(shape, actual_shape, strict=False))
        if len(shape) != len(actual_shape) or not sizes_fit or not np.can_cast(actual_dtype, dtype, "same_kind"):
            problems.append(f"{name} is declared as {dtype}{list(shape)} but is {actual_dtype}{list(actual_shape)}")
    return "; ".join(problems)


def to_json(signature: Nest) -> Any:
    return trees.to_json(signature, lambda leaf: [list(leaf.shape), columns(leaf)[""][1].name])


def from_json(node: Any) -> Nest:
    return signature(with_own_types(trees.from_json(node, lambda leaf: FieldSpec(tuple(leaf[0]), np.dtype(leaf[1])))))


def message_signature() -> Nest:
    """The signature of a table whose items are byte strings."""
    tf = load_tensorflow()
    return tf.TensorSpec((), tf.string)
