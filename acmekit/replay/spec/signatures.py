"""Table signatures: made from specs or examples, and compared with items by name, which Reverb does only by position.

A signature is a pytree of `FieldSpec`s. Its columns are those leaves as `(shape, dtype)` pairs, by path.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import tree
from acme.types import Transition

from acmekit import trees
from acmekit.errors import UsageError
from acmekit.trees import Nest

# A signature comes back from a server or a file with look-alike named tuples. These are the real ones.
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
    name: str | None = dataclasses.field(default=None, compare=False)


def build(spec: Nest) -> Nest:
    """The signature of a pytree of specs or example arrays. Each field is named after its path."""
    spec = as_arrays(spec, floats=np.float32)
    require_storable(columns(spec))
    tree.traverse(_remember_named_tuple, spec)
    fields = []
    for name, (shape, dtype) in columns(spec).items():
        is_text = dtype.kind in "SU"  # Later items may have longer text than the example.
        fields.append(FieldSpec(shape, np.dtype(object) if is_text else dtype, name or None))
    return _with_original_types(tree.unflatten_as(spec, fields))


def as_field_specs(declared: Nest) -> Nest:
    """The signature that a table was given, whose leaves may be `tf.TensorSpec`s. None stays None."""
    if declared is None:
        return None
    return _with_original_types(tree.map_structure(lambda leaf: FieldSpec(*_column(leaf), leaf.name), declared))


def to_json(signature: Nest) -> Any:
    """A signature as snapshots, messages and packed tables hold it."""

    def write_field(field: FieldSpec) -> list[object]:
        return [[None if size is None else int(size) for size in field.shape], field.dtype.name]

    return trees.to_json(signature, write_field)


def from_json(node: Any) -> Nest:
    """The signature that `to_json` wrote."""
    if node is None:
        return None
    return _with_original_types(trees.from_json(node, lambda leaf: FieldSpec(tuple(leaf[0]), np.dtype(leaf[1]))))


def columns(spec: Nest) -> dict[str, Column]:
    """The shape and dtype of each leaf by its path, in Reverb's order."""
    return {_name(path): _column(leaf) for path, leaf in tree.flatten_with_path(spec)}


def _name(path: tuple[object, ...]) -> str:
    return "/".join(str(_original_key(key)) for key in path)


def _column(leaf: Nest) -> Column:
    dtype = getattr(leaf.dtype, "as_numpy_dtype", leaf.dtype)  # TensorFlow has dtypes of its own.
    return tuple(leaf.shape), np.dtype(dtype)


def num_bytes(fields: Iterable[Column]) -> int:
    """The size of these fields in one item. A size that varies counts as 1."""
    return sum(math.prod(size or 1 for size in shape) * dtype.itemsize for shape, dtype in fields)


def has_fixed_size(fields: Iterable[Column]) -> bool:
    """Whether these fields take as many bytes in every item."""
    return not any(None in shape or dtype.hasobject for shape, dtype in fields)


def are_numbers(fields: Iterable[Column]) -> bool:
    """Whether none of these fields holds text."""
    return all(dtype.kind in "biufc" for _, dtype in fields)


def in_words(column: Column) -> str:
    """A column as messages show it, such as "float32[4]"."""
    shape, dtype = column
    return f"{dtype}{list(shape)}"


# Checking items against a signature.


def require_storable(fields: dict[str, Column]) -> None:
    """Refuses a dtype that Reverb cannot take, such as bfloat16, so that all engines hold the same ones."""
    for name, (_, dtype) in fields.items():
        if dtype.char not in _STORABLE_TYPE_CODES:
            raise UsageError(
                f"{name or 'the item'} is {dtype}, which replay cannot hold.\n"
                "Store it as one of NumPy's plain numbers, such as float32 or int64."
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


def checked_cast(name: str, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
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


def as_arrays(item: Nest, signature: Nest = None, floats: npt.DTypeLike = np.float64) -> Nest:
    """An item with arrays in place of its Python numbers and lists of numbers.

    Args:
        item: A pytree of arrays, specs, numbers and lists of numbers.
        signature: If given, integers take its dtypes, and are refused if they do not fit.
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
    return item if signature is None else _with_declared_integers(item, columns(signature))


def _with_declared_integers(item: Nest, declared: dict[str, Column]) -> Nest:
    def convert(path: tuple[object, ...], leaf: np.ndarray) -> np.ndarray:
        _, dtype = declared.get(_name(path), ((), leaf.dtype))
        if leaf.dtype == dtype or leaf.dtype.kind not in "iu" or dtype.kind not in "iu":
            return leaf
        return checked_cast(_name(path), leaf, dtype)

    return tree.map_structure_with_path(convert, item)


# Named tuples and integer keys, which do not survive the way through Reverb or JSON by themselves.


def with_text_keys(signature: Nest) -> Nest:
    """A signature as Reverb can hold it, with text for each integer key. `as_field_specs` undoes this."""

    def convert(node: Nest) -> Nest:
        if isinstance(node, Mapping) and not all(isinstance(key, str) for key in node):
            return {_text_key(key): child for key, child in node.items()}
        return None

    return tree.traverse(convert, signature, top_down=False)


def _text_key(key: object) -> str:
    if not isinstance(key, int | np.integer):
        raise UsageError(f"an item has the key {key!r}, which Reverb cannot hold.\nUse text or integers as keys.")
    return f"{_INTEGER_KEY}{int(key) + _KEY_SHIFT:0{_KEY_DIGITS}}"


def _original_key(key: object) -> object:
    if isinstance(key, str) and key.startswith(_INTEGER_KEY):
        return int(key.removeprefix(_INTEGER_KEY)) - _KEY_SHIFT
    return int(key) if isinstance(key, np.integer) else key


def _remember_named_tuple(node: object) -> None:
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        _NAMED_TUPLES[type(node).__name__, node._fields] = type(node)


def _with_original_types(decoded: Nest) -> Nest:
    def restore(node: Nest) -> Nest:
        if isinstance(node, Mapping):
            children = {_original_key(key): child for key, child in node.items()}
            return children if any(isinstance(key, int) for key in children) else None
        named_tuple = _NAMED_TUPLES.get((type(node).__name__, getattr(node, "_fields", ())))
        return named_tuple(*node) if named_tuple else None

    return tree.traverse(restore, decoded, top_down=False)
