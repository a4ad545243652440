"""Writers whose items share their frames: one for tables of the declared signature, and one for packed tables."""

from collections.abc import Sequence

import numpy as np
import reverb

from acmekit.replay import footprint
from acmekit.replay.reverb.frame_pool import FramePool
from acmekit.replay.reverb.packed import MOST_FRAMES_IN_CHUNK, Packing
from acmekit.replay.reverb.writer import Writer
from acmekit.replay.signatures import Column

# A chunk is unpacked whole for each item that is sampled from it.
_MOST_CHUNK_BYTES = 65_536
_MOST_RECORDS_IN_CHUNK = 32


class SharedFieldsWriter(Writer):
    """Writes items of the declared signature, in which an observation is the row that was another item's next one.

    Each field stays one whole row, as Reverb's `TimestepDataset` cannot read an item whose columns differ in length.
    """

    def __init__(self, client: reverb.Client, table: str, columns: Sequence[Column]) -> None:
        super().__init__(client, table, [])
        self._pools = [(FramePool(self, len(fields)), fields) for fields in footprint.alike_image_fields(columns)]
        shared = {field for _, fields in self._pools for field in fields}
        self._own_columns = {
            field: self.add_column(footprint.chunk_rows(column))
            for field, column in enumerate(columns)
            if field not in shared
        }

    def write(self, leaves: list[np.ndarray], priorities: list[float]) -> None:
        """Queues one item for each priority. `leaves` has an `[item, ...]` array for each field."""
        leaves = [np.ascontiguousarray(leaf) for leaf in leaves]
        for index, priority in enumerate(priorities):
            cells = {}
            for field, column in self._own_columns.items():
                cells[field] = self.append(column, leaves[field][index, ...])
            for pool, fields in self._pools:
                cells.update(zip(fields, pool.cells([leaves[field][index] for field in fields]), strict=True))
            self.create_item(priority, [[cells[field]] for field in range(len(leaves))], [True] * len(leaves))


class PackedFramesWriter(Writer):
    """Writes the items of a packed table that keeps frames apart. `is_queue` sends each at once."""

    def __init__(self, client: reverb.Client, table: str, packing: Packing, is_queue: bool) -> None:
        super().__init__(client, table, [])
        self._packing = packing
        record_rows = _chunk_rows(packing.record_bytes, 1 if is_queue else _MOST_RECORDS_IN_CHUNK)
        self._record_column = self.add_column(record_rows)
        self._pools = []
        for frame_bytes, count in packing.frame_counts.items():
            frame_rows = _chunk_rows(frame_bytes, 1 if is_queue else MOST_FRAMES_IN_CHUNK)
            self._pools.append(FramePool(self, count, frame_rows))

    def write(self, leaves: list[np.ndarray], priorities: list[float]) -> None:
        """Queues one item for each priority. `leaves` has an `[item, ...]` array for each declared field."""
        records = self._packing.records(leaves)
        indices = self._packing.frame_indices(records)
        frames = self._packing.frames(leaves)
        squeeze = [True] + [False] * len(self._pools)
        for index, priority in enumerate(priorities):
            columns = []
            for pool, fields, own_indices in zip(self._pools, frames, indices, strict=True):
                cells, own_indices[index] = pool.column([each for field in fields for each in field[index]])
                columns.append(cells)
            record = self.append(self._record_column, records[index])
            self.create_item(priority, [[record], *columns], squeeze)


def _chunk_rows(row_bytes: int, most: int) -> int:
    return min(most, max(1, _MOST_CHUNK_BYTES // row_bytes))
