"""Tables that hold each item's fields together, as one column of bytes: its record.

Reverb's cost is mostly per column, so small items move several times faster this way. Only acmekit's client can
then read them: it finds the declared signature in the name of that column.

Images stay out of the record. A further column for each size of frame refers to the frames that the item needs, which
it shares with its neighbours. The record ends with the index in that column of each of the item's frames.
"""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence

import numpy as np

from acmekit.errors import UsageError
from acmekit.replay.sizing import reverb_frame_layout
from acmekit.replay.spec import TableInfo, signatures
from acmekit.replay.spec.frames import FrameLayout
from acmekit.replay.spec.signatures import FieldSpec
from acmekit.trees import Nest, unflattener

_MARK = "acmekit-packed:"
_FRAMES_MARK = "acmekit-packed-frames:"
MAX_FRAMES_IN_CHUNK = 8


class PackedFormat:
    """How the items of one signature are packed. `layouts` has the fields of images, by their index."""

    def __init__(self, signature: Nest, layouts: Mapping[int, FrameLayout]) -> None:
        self.signature = signature
        self._unflatten = unflattener(self.signature)
        self._layouts = layouts
        columns = list(signatures.columns(signature).values())
        self._shapes = [tuple(size or 0 for size in shape) for shape, _ in columns]
        self._dtypes = [dtype for _, dtype in columns]

        self.frame_counts: dict[int, int] = {}
        """How many frames an item has, by their size in bytes."""
        self._slices: list[slice] = []
        """Where each field is: among the record's bytes, or among the item's frames of its size."""
        self._fields_bytes = 0
        for field, shape in enumerate(self._shapes):
            size = math.prod(shape) * self._dtypes[field].itemsize
            if layout := layouts.get(field):
                start = self.frame_counts.get(layout.frame_bytes, 0)
                end = self.frame_counts[layout.frame_bytes] = start + size // layout.frame_bytes
            else:
                start = self._fields_bytes
                end = self._fields_bytes = start + size
            self._slices.append(slice(start, end))

        num_frames = sum(self.frame_counts.values())
        self._index_dtype = np.min_scalar_type(num_frames * MAX_FRAMES_IN_CHUNK)
        self.record_bytes = self._fields_bytes + num_frames * self._index_dtype.itemsize

    def stored_signature(self) -> Nest:
        """The signature that Reverb is given."""
        byte = np.dtype(np.uint8)
        declared = signatures.to_json(self.signature)
        if not self._layouts:
            return FieldSpec((self.record_bytes,), byte, _MARK + json.dumps(declared))
        layouts = [[field, layout.frame_shape, layout.channels] for field, layout in self._layouts.items()]
        record = FieldSpec((self.record_bytes,), byte, _FRAMES_MARK + json.dumps([declared, layouts]))
        return record, *(FieldSpec((None, size), byte) for size in self.frame_counts)

    def records(self, leaves: Sequence[np.ndarray]) -> np.ndarray:
        """A batch's records, `[item, byte]`, in which the indices of frames are still to be set."""
        records = np.empty((len(leaves[0]), self.record_bytes), np.uint8)
        for field, leaf in enumerate(leaves):
            if field not in self._layouts:
                records[:, self._slices[field]] = self._as_bytes(field, leaf)
        return records

    def frame_indices(self, records: np.ndarray) -> list[np.ndarray]:
        """For each size of frame, a view of the records' indices, `[item, frame]`."""
        indices = records[:, self._fields_bytes :].view(self._index_dtype)
        return np.split(indices, np.cumsum(list(self.frame_counts.values()))[:-1], axis=1)

    def frames(self, leaves: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
        """For each size of frame, a batch's fields that have such frames, as `[item, frame, byte]`."""
        by_size: dict[int, list[np.ndarray]] = {size: [] for size in self.frame_counts}
        for field, layout in self._layouts.items():
            frames = self._as_bytes(field, layout.split(leaves[field]))
            by_size[layout.frame_bytes].append(frames.reshape(len(frames), -1, layout.frame_bytes))
        return list(by_size.values())

    def _as_bytes(self, field: int, values: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(values, self._dtypes[field]).reshape(len(values), -1).view(np.uint8)

    def unpack(self, columns: Sequence[np.ndarray]) -> Nest:
        """The declared items for a batch's stored columns. Those of frames may end in padding."""
        records, *frame_columns = columns
        frames = dict(zip(self.frame_counts, frame_columns, strict=True))
        indices = dict(zip(frames, self.frame_indices(records), strict=True)) if frames else {}
        items = np.arange(len(records))[:, None]
        leaves = []
        for field, (span, shape, dtype) in enumerate(zip(self._slices, self._shapes, self._dtypes, strict=True)):
            if layout := self._layouts.get(field):
                own_frames = frames[layout.frame_bytes][items, indices[layout.frame_bytes][:, span]]
                leaves.append(_joined(own_frames.view(dtype), layout, (len(records), *shape)))
            else:
                leaves.append(np.ascontiguousarray(records[:, span]).view(dtype).reshape(len(records), *shape))
        return self._unflatten(leaves)


def _joined(frames: np.ndarray, layout: FrameLayout, shape: tuple[int, ...]) -> np.ndarray:
    """A field of this shape from its frames, which are in the order that `layout.split` gives."""
    num_channels = math.prod(layout.channels)
    if num_channels == 1:
        return frames.reshape(shape)
    # A channel at a time, which is several times faster than NumPy's copy of the transposed array.
    by_channel = frames.reshape(-1, num_channels, frames.shape[-1])
    return np.stack(list(by_channel.swapaxes(0, 1)), axis=-1).reshape(shape)


def can_pack(table: TableInfo) -> bool:
    """Whether a table's items are known to have one fixed size."""
    return bool(table.columns) and signatures.has_fixed_size(table.columns.values())


def packed_copy(table: TableInfo, shares_frames: bool) -> TableInfo:
    """The same table with packed items. Without `shares_frames`, images stay in the record."""
    if table.has_extensions:
        raise UsageError(f"table {table.name!r} has extensions, which a packed copy would lose.\nDrop --pack-replay.")
    layouts = {}
    for field, column in enumerate(table.columns.values()):
        if shares_frames and (layout := reverb_frame_layout(column)):
            layouts[field] = layout
    return dataclasses.replace(table, signature=PackedFormat(table.signature, layouts).stored_signature())


def packed_format_of(stored: Nest) -> PackedFormat | None:
    """How the table that Reverb holds with this signature is packed, or None if it is not."""
    record = stored[0] if isinstance(stored, tuple) and stored else stored
    name = getattr(record, "name", None)
    if not (isinstance(name, str) and name.startswith((_MARK, _FRAMES_MARK))):
        return None
    content = json.loads(name.partition(":")[2])
    declared, saved_layouts = content if name.startswith(_FRAMES_MARK) else (content, [])
    signature = signatures.from_json(declared)
    dtypes = [dtype for _, dtype in signatures.columns(signature).values()]
    layouts = {
        field: FrameLayout(tuple(frame_shape), tuple(channels), dtypes[field])
        for field, frame_shape, channels in saved_layouts
    }
    return PackedFormat(signature, layouts)
