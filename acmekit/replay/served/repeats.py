"""A batch of items with each frame of its images only once, which is how it travels to the server.

Consecutive Atari transitions hold each frame eight times, so this spares the network and the server most of their work.
"""

from collections.abc import Collection, Sequence

import numpy as np

from acmekit.replay.frames import FrameLayout, frame_digest
from acmekit.replay.memory.frame_stores import FRAME_NUMBER
from acmekit.replay.memory.images import NumberedImages, frames_in_parts, indices_by_frame_bytes, numbered_columns
from acmekit.replay.signatures import Column, fits, in_words


class Repeats:
    """Takes the repeated frames out of batches whose fields are `columns`, and reads what is left."""

    def __init__(self, columns: Collection[Column]) -> None:
        self._sent_columns, self._layouts = numbered_columns(columns)
        self._indices = indices_by_frame_bytes(self._layouts)
        self._sent_columns += [((frame_bytes,), np.dtype(np.uint8)) for frame_bytes in self._indices]

    def remove(self, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The leaves with the numbers of frames in place of images, followed by the distinct frames of each size."""
        arrays = list(leaves)
        for frame_bytes, indices in self._indices.items():
            distinct = _DistinctFrames()
            for index in indices:
                arrays[index] = distinct.add(leaves[index], self._layouts[index])
            arrays.append(np.frombuffer(distinct.data, np.uint8).reshape(-1, frame_bytes))
        return arrays

    def read(self, arrays: Sequence[np.ndarray], count: int) -> list[np.ndarray | NumberedImages]:
        """What `remove` made of `count` items, as a table takes it. Anything else raises `ValueError`."""
        for array, column in zip(arrays, self._sent_columns, strict=True):
            if array.dtype != column[1] or not fits(column, (array.shape[1:], array.dtype)):
                raise ValueError(f"a field of {in_words(column)} came as {in_words((array.shape[1:], array.dtype))}")
        leaves = arrays[: len(arrays) - len(self._indices)]
        if any(len(leaf) != count for leaf in leaves):
            raise ValueError("a field has another number of rows than there are priorities")
        rows: list[np.ndarray | NumberedImages] = list(leaves)
        for indices, frames in zip(self._indices.values(), arrays[len(leaves) :], strict=True):
            for index in indices:
                if not ((leaves[index] >= 0) & (leaves[index] < len(frames))).all():
                    raise ValueError("an image refers to a frame that did not come")
                rows[index] = NumberedImages(leaves[index], frames)
        return rows


class _DistinctFrames:
    """Frames of one size, each once, in the order in which they first came."""

    def __init__(self) -> None:
        self.data = bytearray()
        self._numbers: dict[int, int] = {}

    def add(self, images: np.ndarray, layout: FrameLayout) -> np.ndarray:
        """Takes in the frames of a batch of images, and returns their numbers."""
        found = []
        for frames in frames_in_parts(images, layout):
            for frame in frames:
                digest = frame_digest(frame)
                if digest not in self._numbers:
                    self._numbers[digest] = len(self._numbers)
                    self.data += frame.data
                found.append(self._numbers[digest])
        return np.array(found, FRAME_NUMBER).reshape(layout.outer_shape(images.shape))
