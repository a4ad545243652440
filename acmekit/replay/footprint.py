"""How much memory a table's items take in each engine."""

import math
from collections.abc import Collection

from acmekit.replay.signatures import Column

# Reverb's bookkeeping, fitted to the server's growth over 40,000 five-field items in chunks of 1, 4 and 16 rows.
_REVERB_BYTES_PER_ITEM = 400
_REVERB_BYTES_PER_FIELD = 210
_REVERB_BYTES_PER_CHUNK = 850
# Longer chunks save that memory, but a chunk is unpacked whole for each item that is sampled from it.
_MOST_CHUNK_BYTES = 2048
_MOST_CHUNK_ROWS = 4
_MEMORY_BYTES_PER_ITEM = 56


def _field_bytes(column: Column) -> int:
    shape, dtype = column
    return math.prod(size or 1 for size in shape) * dtype.itemsize


def data_bytes(columns: Collection[Column]) -> int:
    """The size of one item's fields. A size that varies counts as 1."""
    return sum(_field_bytes(column) for column in columns)


def chunk_rows(column: Column) -> int:
    """How many items share one of Reverb's chunks of this field. Rows whose size varies cannot share one."""
    shape, dtype = column
    if None in shape or dtype.hasobject:
        return 1
    return max(1, min(_MOST_CHUNK_ROWS, _MOST_CHUNK_BYTES // max(1, _field_bytes(column))))


def stored_bytes(columns: Collection[Column], engine: str) -> int:
    """An estimate for one item, with the engine's overhead and without compression."""
    if engine == "memory":
        return data_bytes(columns) + _MEMORY_BYTES_PER_ITEM
    overhead = _REVERB_BYTES_PER_ITEM
    for column in columns:
        overhead += _REVERB_BYTES_PER_FIELD + _REVERB_BYTES_PER_CHUNK // chunk_rows(column)
    return data_bytes(columns) + overhead
