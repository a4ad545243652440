"""Tables that hold each item as one column of bytes.

Reverb's cost is mostly per column, so small items move several times faster this way. Only acmekit's client can
then read them: it finds the declared signature in the name of that column.
"""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tree

from acmekit.errors import UsageError
from acmekit.replay import recipes, signatures, tables
from acmekit.replay.backend import load_tensorflow
from acmekit.replay.signatures import Column
from acmekit.trees import Nest

_MARK = "acmekit-packed:"


def packed_table(table: Any) -> Any:
    """A packed copy of an empty table, or the table itself when its items have no fixed size."""
    info = tables.describe(table)
    if not info.signature or any(None in shape or dtype.hasobject for shape, dtype in info.signature.values()):
        return table
    if tables.has_extensions(table):
        raise UsageError(f"table {info.name!r} has extensions, which a packed copy would lose.\nDrop --pack-replay.")
    declared = signatures.to_json(table.info.signature)
    return recipes.table_like(
        info, load_tensorflow().TensorSpec([info.item_bytes], np.uint8, _MARK + json.dumps(declared))
    )


def declared_signature(stored: Nest) -> Nest:
    """The signature that a packed table stands for, or None for any other table."""
    name = getattr(stored, "name", None)
    if not (isinstance(name, str) and name.startswith(_MARK)):
        return None
    return signatures.from_json(json.loads(name.removeprefix(_MARK)))


def pack(leaves: Sequence[np.ndarray], columns: Sequence[Column]) -> np.ndarray:
    rows = [
        np.ascontiguousarray(leaf, dtype).reshape(len(leaf), -1)
        for leaf, (_, dtype) in zip(leaves, columns, strict=True)
    ]
    return np.concatenate([each.view(np.uint8) for each in rows], axis=1)


def unpack(rows: np.ndarray, signature: Nest) -> Nest:
    leaves, start = [], 0
    for shape, dtype in signatures.columns(signature).values():
        sizes = [size or 0 for size in shape]
        end = start + math.prod(sizes) * dtype.itemsize
        leaves.append(np.ascontiguousarray(rows[:, start:end]).view(dtype).reshape(len(rows), *sizes))
        start = end
    return tree.unflatten_as(signature, leaves)
