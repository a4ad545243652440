"""Tables that hold each item as one column of bytes.

Reverb's cost is mostly per column, so small items move several times faster this way. Only acmekit's client can
then read them: it finds the declared signature in the name of that column.
"""

import dataclasses
import json
import math
from collections.abc import Sequence

import numpy as np
import tree

from acmekit.errors import UsageError
from acmekit.replay import signatures
from acmekit.replay.reverb import conversion
from acmekit.replay.reverb.loading import load_tensorflow
from acmekit.replay.signatures import Column
from acmekit.replay.spec import TableSpec
from acmekit.trees import Nest

_MARK = "acmekit-packed:"


def can_pack(spec: TableSpec) -> bool:
    """Whether a table's items are known to have one fixed size."""
    columns = spec.info().signature
    if not columns:
        return False
    return not any(None in shape or dtype.hasobject for shape, dtype in columns.values())


def packed_spec(spec: TableSpec) -> TableSpec:
    """The spec of a table's packed copy."""
    if spec.has_extensions:
        raise UsageError(f"table {spec.name!r} has extensions, which a packed copy would lose.\nDrop --pack-replay.")
    name = _MARK + json.dumps(signatures.to_json(spec.signature))
    column = load_tensorflow().TensorSpec([spec.info().item_bytes], np.uint8, name)
    return dataclasses.replace(spec, signature=column)


def declared_signature(stored: Nest) -> Nest:
    """The signature that a packed table stands for, or None for any other table."""
    name = getattr(stored, "name", None)
    if not (isinstance(name, str) and name.startswith(_MARK)):
        return None
    return conversion.tensor_specs(signatures.from_json(json.loads(name.removeprefix(_MARK))))


def pack(leaves: Sequence[np.ndarray], columns: Sequence[Column]) -> np.ndarray:
    """A batch's leaves as one `[item, byte]` array."""
    parts = []
    for leaf, (_, dtype) in zip(leaves, columns, strict=True):
        parts.append(np.ascontiguousarray(leaf, dtype).reshape(len(leaf), -1).view(np.uint8))
    return np.concatenate(parts, axis=1)


def unpack(rows: np.ndarray, signature: Nest) -> Nest:
    """The batch that `pack` turned into these `[item, byte]` rows."""
    leaves = []
    start = 0
    for shape, dtype in signatures.columns(signature).values():
        sizes = [size or 0 for size in shape]
        end = start + math.prod(sizes) * dtype.itemsize
        leaves.append(np.ascontiguousarray(rows[:, start:end]).view(dtype).reshape(len(rows), *sizes))
        start = end
    return tree.unflatten_as(signature, leaves)
