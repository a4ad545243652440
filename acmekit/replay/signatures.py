"""Table signatures: made from specs, and compared with items by name, which Reverb does only by position."""

from typing import Any

import numpy as np
import tree
from acme.types import Transition

from acmekit.errors import UsageError
from acmekit.replay.backend import load_tensorflow
from acmekit.trees import Nest

# A signature comes back from the server with look-alike named tuples. These are the real ones.
_NAMED_TUPLES: dict[tuple[str, tuple[str, ...]], Any] = {("Transition", Transition._fields): Transition}

Column = tuple[tuple[int | None, ...], np.dtype]


def signature(spec: Nest) -> Nest:
    """The `tf.TensorSpec`s for a nest of specs or example arrays, as `Table(signature=...)` takes them."""
    tf = load_tensorflow()

    def remember(node: Any) -> None:
        if isinstance(node, tuple) and hasattr(node, "_fields"):
            _NAMED_TUPLES[type(node).__name__, node._fields] = type(node)

    tree.traverse(remember, spec)
    return tree.unflatten_as(spec, [tf.TensorSpec(*column, name or None) for name, column in columns(spec).items()])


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
    problems = [f"{name} is written but not declared" for name in written if name not in declared]
    problems += [f"{name} is declared but not written" for name in declared if name not in written]
    if not problems and list(written) != list(declared):
        problems.append(f"the fields are declared in the order {list(declared)} but written as {list(written)}")
    for name in declared.keys() & written.keys():
        (shape, dtype), (actual_shape, actual_dtype) = declared[name], written[name]
        sizes_fit = all(size in (None, actual) for size, actual in zip(shape, actual_shape, strict=False))
        if len(shape) != len(actual_shape) or not sizes_fit or not np.can_cast(actual_dtype, dtype, "same_kind"):
            problems.append(f"{name} is declared as {dtype}{list(shape)} but is {actual_dtype}{list(actual_shape)}")
    if problems:
        raise UsageError(
            f"the items do not match the signature of table {table!r}: {'; '.join(problems)}.\n"
            "Build the signature and the adder from the same specs; declare actor outputs in the policy's extras_spec."
        )


def message_signature() -> Nest:
    """The signature of a table whose items are byte strings."""
    tf = load_tensorflow()
    return tf.TensorSpec((), tf.string)
