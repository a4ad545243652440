"""Table signatures: made from specs, and compared with items by name, which Reverb does only by position.

A signature is a nest whose leaves have a shape and a dtype. A column is one such leaf as a plain pair.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import tree
from acme.types import Transition

from acmekit import trees
from acmekit.errors import UsageError
from acmekit.trees import Nest

# A signature comes back from the server with look-alike named tuples. These are the real ones, by name and fields.
_NAMED_TUPLES: dict[tuple[str, tuple[str, ...]], type] = {("Transition", Transition._fields): Transition}

# Reverb's signatures take only text as a key. An integer is shifted and padded, so that the text sorts as it does.
_INTEGER_KEY = "acmekit-integer:"
_KEY_SHIFT = 2**63
_KEY_DIGITS = 20

# Booleans, integers, floats of up to 64 bits, complex numbers made of those, and text.
_STORABLE_TYPE_CODES = "?" + np.typecodes["AllInteger"] + "efdFD" + "OSU"

Shape = tuple[int | None, ...]
Column = tuple[Shape, np.dtype]


@dataclasses.dataclass(frozen=True)
class FieldSpec:
    """One field of an item. A size of None varies from item to item."""

    shape: Shape
    dtype: np.dtype
    name: str | None = None


def build(spec: Nest, make_field: Callable[[Shape, np.dtype, str | None], object] = FieldSpec) -> Nest:
    """The signature of a nest of specs or example arrays, whose leaves `make_field(shape, dtype, name)` makes."""
    spec = as_arrays(spec, floats=np.float32)
    require_storable(columns(spec))
    tree.traverse(_remember_named_tuple, spec)
    fields = [make_field(shape, dtype, name or None) for name, (shape, dtype) in columns(spec).items()]
    return tree.unflatten_as(spec, fields)


def require_storable(fields: dict[str, Column]) -> None:
    """Refuses a dtype that Reverb cannot take, such as bfloat16, so that both engines hold the same ones."""
    for name, (_, dtype) in fields.items():
        if dtype.char not in _STORABLE_TYPE_CODES:
            raise UsageError(
                f"{name or 'the item'} is {dtype}, which replay cannot hold.\n"
                "Store it as one of NumPy's plain numbers, such as float32 or int64."
            )


def _remember_named_tuple(node: object) -> None:
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        _NAMED_TUPLES[type(node).__name__, node._fields] = type(node)


def with_own_types(decoded: Nest) -> Nest:
    """A decoded signature with the named tuples and the integer keys from which it was built."""

    def restore(node: Nest) -> Nest:
        if isinstance(node, Mapping):
            own_keys = {_own_key(key): child for key, child in node.items()}
            return own_keys if any(isinstance(key, int) for key in own_keys) else None
        own_type = _NAMED_TUPLES.get((type(node).__name__, getattr(node, "_fields", ())))
        return own_type(*node) if own_type else None

    return tree.traverse(restore, decoded, top_down=False)


def with_text_keys(signature: Nest) -> Nest:
    """A signature as Reverb can hold it, with text for each integer key. `with_own_types` undoes this."""

    def convert(node: Nest) -> Nest:
        if isinstance(node, Mapping) and not all(isinstance(key, str) for key in node):
            return {_text_key(key): child for key, child in node.items()}
        return None

    return tree.traverse(convert, signature, top_down=False)


def _text_key(key: object) -> str:
    if not isinstance(key, int | np.integer):
        raise UsageError(f"an item has the key {key!r}, which Reverb cannot hold.\nUse text or integers as keys.")
    return f"{_INTEGER_KEY}{int(key) + _KEY_SHIFT:0{_KEY_DIGITS}}"


def _own_key(key: object) -> object:
    if isinstance(key, str) and key.startswith(_INTEGER_KEY):
        return int(key.removeprefix(_INTEGER_KEY)) - _KEY_SHIFT
    return int(key) if isinstance(key, np.integer) else key


def as_arrays(item: Nest, declared: Nest = None, floats: npt.DTypeLike = np.float64) -> Nest:
    """An item with arrays in place of its Python numbers and lists of numbers.

    Args:
        item: A nest of arrays, specs, numbers and lists of numbers.
        declared: A signature. Integers take its dtypes, and are refused if they do not fit.
        floats: The dtype that Python's floats get.
    """

    def convert(node: Nest) -> np.ndarray | None:
        if isinstance(node, np.generic | str | bytes):
            return np.asarray(node)
        leaves = tree.flatten(node) if isinstance(node, list) else [node]
        if not leaves or any(type(leaf) not in (bool, int, float) for leaf in leaves):
            return None
        array = np.asarray(node)
        return array.astype(floats) if array.dtype == np.float64 else array

    item = tree.traverse(convert, item)
    for path, leaf in tree.flatten_with_path(item):
        if not hasattr(leaf, "dtype"):
            name = _name(path) or "the item"
            raise UsageError(f"{name} is {leaf!r:.60}, but a field must be an array, a number or a spec.")
    return item if declared is None else _with_declared_integers(item, columns(declared))


def _with_declared_integers(item: Nest, declared: dict[str, Column]) -> Nest:
    def convert(path: tuple[object, ...], leaf: np.ndarray) -> np.ndarray:
        _, dtype = declared.get(_name(path), ((), leaf.dtype))
        if leaf.dtype == dtype or leaf.dtype.kind not in "iu" or dtype.kind not in "iu":
            return leaf
        return narrowed(_name(path), leaf, dtype)

    return tree.map_structure_with_path(convert, item)


def narrowed(name: str, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A field's values in a narrower dtype. A float may be rounded; a value that would wrap or overflow is refused."""
    with np.errstate(over="ignore"):
        converted = values.astype(dtype)
    is_lost = converted != values if dtype.kind in "iu" else np.isinf(converted) & np.isfinite(values)
    if is_lost.any():
        raise UsageError(
            f"{name or 'the item'} holds a number that its declared {dtype} cannot: {values[is_lost].flat[0]}.\n"
            "Declare a wider dtype."
        )
    return converted


def _name(path: tuple[object, ...]) -> str:
    return "/".join(str(_own_key(key)) for key in path)


def columns(spec: Nest) -> dict[str, Column]:
    """Each field's shape and dtype by name, in Reverb's order."""
    return {_name(path): _column(leaf) for path, leaf in tree.flatten_with_path(spec)}


def _column(leaf: Nest) -> Column:
    dtype = getattr(leaf.dtype, "as_numpy_dtype", leaf.dtype)  # TensorFlow has dtypes of its own.
    return tuple(leaf.shape), np.dtype(dtype)


def check_item(table: str, declared: dict[str, Column], written: dict[str, Column]) -> None:
    """Refuses an item that differs from the signature by more than a harmless cast."""
    if problems := mismatches(declared, written):
        raise UsageError(
            f"the items do not match the signature of table {table!r}: {problems}.\n"
            "Build the signature and the items from the same specs. An actor's outputs go in its policy's extras_spec."
        )


def mismatches(declared: dict[str, Column], written: dict[str, Column]) -> str:
    """The ways in which written fields differ from declared ones, in words, or "" if they fit."""
    problems = [f"{name} is written but not declared" for name in written if name not in declared]
    problems += [f"{name} is declared but not written" for name in declared if name not in written]
    if not problems and list(written) != list(declared):
        problems.append(f"the fields are declared in the order {list(declared)} but written as {list(written)}")
    for name, column in declared.items():
        if name in written and not fits(column, written[name]):
            problems.append(f"{name} is declared as {in_words(column)} but is {in_words(written[name])}")
    return "; ".join(problems)


def fits(declared: Column, written: Column) -> bool:
    """Whether a written column has the declared shape, and a dtype of the same kind."""
    shape, dtype = declared
    written_shape, written_dtype = written
    if len(shape) != len(written_shape) or not np.can_cast(written_dtype, dtype, "same_kind"):
        return False
    return all(size in (None, written_size) for size, written_size in zip(shape, written_shape, strict=True))


def in_words(column: Column) -> str:
    """A column as messages show it, such as "float32[4]"."""
    shape, dtype = column
    return f"{dtype}{list(shape)}"


def to_json(signature: Nest) -> Any:
    """A signature as snapshots and packed tables store it."""

    def write_leaf(leaf: Nest) -> list[object]:
        shape, dtype = _column(leaf)
        return [list(shape), dtype.name]

    return trees.to_json(with_own_types(signature), write_leaf)


def from_json(node: Any) -> Nest:
    """The signature that `to_json` wrote, with `FieldSpec`s as its leaves."""
    return with_own_types(trees.from_json(node, lambda leaf: FieldSpec(tuple(leaf[0]), np.dtype(leaf[1]))))
