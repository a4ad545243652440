"""A table's images, which its columns hold as the numbers of their frames."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from acmekit.replay.frames import FrameLayout, frame_layout
from acmekit.replay.memory.frame_stores import FRAME_NUMBER, CompressedFrames, FrameStore, KeptFrames, PlainFrames
from acmekit.replay.signatures import Column
from acmekit.replay.sizing import MEMORY_BYTES_PER_FRAME

# Images are split a few at a time, so that they are still in the processor's cache when they are hashed.
_SPLIT_BYTES = 2**18

Rows = list[np.ndarray]
"""An array for each column, with a row for each item."""


@dataclasses.dataclass(frozen=True)
class NumberedImages:
    """A column of images that is already split into frames. A table takes it in place of an array."""

    numbers: np.ndarray
    """For each item, the rows of `frames` that make its image."""
    frames: np.ndarray
    """Contiguous rows of bytes."""

    def __getitem__(self, items: slice) -> "NumberedImages":
        return NumberedImages(self.numbers[items], self.frames)

    def copy(self) -> "NumberedImages":
        """The same images, since nobody changes their arrays."""
        return self


NewRows = Sequence[np.ndarray | NumberedImages]
"""The `Rows` of items that are yet to be stored."""


class Images:
    """Turns the images in a table's rows into frame numbers, and back. Other fields pass through untouched.

    Fields whose frames have the same size share a store, so a next observation costs only what is new in it.

    Attributes:
        stores: The frames, by their size in bytes.
    """

    def __init__(self, compress: bool) -> None:
        self._store_type = CompressedFrames if compress else PlainFrames
        self.stores: dict[int, FrameStore] = {}
        self._layouts: dict[int, FrameLayout] = {}
        """By the index of the column."""
        self._indices: dict[int, list[int]] = {}
        """The columns that each store serves."""

    def declare(self, columns: Iterable[Column]) -> list[Column]:
        """Takes note of the table's fields, and returns the columns that the table must keep for them."""
        stored, self._layouts = numbered_columns(columns)
        self._indices = indices_by_frame_bytes(self._layouts)
        self.stores = {frame_bytes: self._store_type(frame_bytes) for frame_bytes in self._indices}
        return stored

    def bytes_in_use(self) -> int:
        """The memory that the frames take, with their bookkeeping."""
        return sum(store.data_bytes + len(store) * MEMORY_BYTES_PER_FRAME for store in self.stores.values())

    def add(self, rows: NewRows) -> Rows:
        """Stores the frames of some items, and returns their rows as the table keeps them."""
        return [self._add(index, column) for index, column in enumerate(rows)]

    def _add(self, index: int, column: np.ndarray | NumberedImages) -> np.ndarray:
        layout = self._layouts.get(index)
        if isinstance(column, NumberedImages):
            return self.stores[column.frames.shape[1]].add_numbered(column.frames, column.numbers)
        if layout is None:
            return column
        numbers = [self.stores[layout.frame_bytes].add(frames) for frames in frames_in_parts(column, layout)]
        return np.concatenate(numbers).reshape(layout.outer_shape(column.shape))

    def read(self, stored: Rows) -> Rows:
        """The rows that were given to `add`. A channels-last image keeps each channel together in memory."""
        rows = list(stored)
        for frame_bytes, indices in self._indices.items():
            # In one array: malloc gives several large ones back to the system, and each batch then faults them in.
            self._join(self.stores[frame_bytes].read(_numbers_in(stored, indices)), indices, rows)
        return rows

    def _join(self, frames: np.ndarray, indices: list[int], rows: Rows) -> None:
        """Replaces the frame numbers of these columns by images, which are views of `frames`."""
        start = 0
        for index in indices:
            layout = self._layouts[index]
            own: np.ndarray = np.ndarray(rows[index].shape + layout.frame_shape, layout.dtype, frames, start)
            rows[index] = layout.join(own)
            start += own.nbytes

    def pack(self, stored: Rows) -> list[np.ndarray]:
        """What `read` gives, in fewer bytes: the rows, and then each store's `KeptFrames`, to which they refer."""
        arrays = list(stored)
        for frame_bytes, indices in self._indices.items():
            distinct = np.unique(_numbers_in(stored, indices))
            for index in indices:
                arrays[index] = distinct.searchsorted(stored[index]).astype(FRAME_NUMBER)
            arrays += self.stores[frame_bytes].read_as_kept(distinct)
        return arrays

    def unpack(self, arrays: Sequence[np.ndarray]) -> Rows:
        """The rows for what `pack` gave, in any process that has declared the same fields."""
        count = len(arrays) - len(KeptFrames._fields) * len(self.stores)
        rows, kept = list(arrays[:count]), iter(arrays[count:])
        for indices in self._indices.values():
            frames = KeptFrames(next(kept), next(kept)).take(_numbers_in(rows, indices))
            self._join(frames, indices, rows)
        return rows

    def release(self, columns: Rows, slots: np.ndarray) -> None:
        """Lets go of the frames of the items in these slots of the table's columns."""
        for index, layout in self._layouts.items():
            numbers = columns[index][slots]
            for each in numbers if numbers.dtype.hasobject else [numbers]:
                self.stores[layout.frame_bytes].release(each.ravel())


def numbered_columns(columns: Iterable[Column]) -> tuple[list[Column], dict[int, FrameLayout]]:
    """The columns with the numbers of frames in place of images, and the layouts of those images by their index."""
    numbered = list(columns)
    layouts = {}
    for index, (shape, dtype) in enumerate(numbered):
        if layout := frame_layout((shape, dtype)):
            layouts[index] = layout
            numbered[index] = (layout.outer_shape(shape), FRAME_NUMBER)
    return numbered, layouts


def indices_by_frame_bytes(layouts: Mapping[int, FrameLayout]) -> dict[int, list[int]]:
    """For each size of frame, the columns that have it."""
    indices: dict[int, list[int]] = {}
    for index, layout in layouts.items():
        indices.setdefault(layout.frame_bytes, []).append(index)
    return indices


def _numbers_in(stored: Rows, indices: list[int]) -> np.ndarray:
    return np.concatenate([stored[index] for index in indices], axis=None)


def frames_in_parts(images: np.ndarray, layout: FrameLayout) -> Iterator[np.ndarray]:
    """The frames of a batch of images, in order, as contiguous rows of bytes."""
    step = max(1, _SPLIT_BYTES // max(1, math.prod(images.shape[1:]) * layout.dtype.itemsize))
    for start in range(0, len(images), step):
        yield _frames_of(images[start : start + step], layout)


def _frames_of(images: np.ndarray, layout: FrameLayout) -> np.ndarray:
    if layout.channels == (4,) and layout.dtype == np.uint8:
        frames = _four_channels(images, layout.frame_bytes)
    else:
        frames = np.ascontiguousarray(layout.split(images), layout.dtype)
    return frames.reshape(-1).view(np.uint8).reshape(-1, layout.frame_bytes)


def _four_channels(images: np.ndarray, pixels: int) -> np.ndarray:
    """The usual stack as `[image, channel, pixel]`, several times faster than NumPy transposes it.

    Each pixel is read as a 32-bit word that starts at the wanted channel, and the cast keeps that word's first byte.
    """
    padded = np.empty(images.size + 3, np.uint8)
    padded[: images.size].reshape(images.shape)[...] = images
    frames = np.empty((images.size // (4 * pixels), 4, pixels), np.uint8)
    for channel in range(4):
        frames[:, channel] = padded[channel : channel + images.size].view("<u4").reshape(-1, pixels)
    return frames
