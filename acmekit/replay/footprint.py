"""How much memory a table's items take in each engine."""

import math
from collections.abc import Collection, Sequence

from acmekit.replay.frames import FrameLayout, frame_layout
from acmekit.replay.signatures import Column

# Reverb's bookkeeping, fitted to the server's growth over 40,000 five-field items in chunks of 1, 4 and 16 rows.
_REVERB_BYTES_PER_ITEM = 400
_REVERB_BYTES_PER_FIELD = 210
_REVERB_BYTES_PER_CHUNK = 850
# Longer chunks save that memory, but a chunk is unpacked whole for each item that is sampled from it.
_MOST_CHUNK_BYTES = 2048
_MOST_CHUNK_ROWS = 4
# Sharing takes time for each item, and a column of its own in a packed table, which smaller images would not repay.
_MIN_SHARED_BYTES = 4096
_MEMORY_BYTES_PER_ITEM = 56


def _field_bytes(column: Column) -> int:
    shape, dtype = column
    return math.prod(size or 1 for size in shape) * dtype.itemsize


def data_bytes(columns: Collection[Column]) -> int:
    """The size of one item's fields. A size that varies counts as 1."""
    return sum(_field_bytes(column) for column in columns)


def has_fixed_size(columns: Collection[Column]) -> bool:
    """Whether these fields take as many bytes in every item."""
    return not any(None in shape or dtype.hasobject for shape, dtype in columns)


def packed_frame_layouts(columns: Sequence[Column]) -> dict[int, FrameLayout]:
    """The fields whose frames the items of a packed Reverb table share, by their place among all."""
    layouts = {}
    for place, column in enumerate(columns):
        if _field_bytes(column) >= _MIN_SHARED_BYTES and (layout := frame_layout(column)):
            layouts[place] = layout
    return layouts


def alike_image_fields(columns: Sequence[Column]) -> list[list[int]]:
    """The places of fields that items share whole in a Reverb table that is not packed, in groups of one shape."""
    groups: dict[Column, list[int]] = {}
    for place in packed_frame_layouts(columns):
        groups.setdefault(columns[place], []).append(place)
    return [places for places in groups.values() if len(places) > 1]


def chunk_rows(column: Column) -> int:
    """How many items share one of Reverb's chunks of this field. Rows whose size varies cannot share one."""
    if not has_fixed_size([column]):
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
