"""Images as references to frames. A table's column holds the numbers of an image's frames, and a store the frames."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from acmekit.replay.memory.frame_stores import FRAME_NUMBER, CompressedFrames, FrameStore, PlainFrames
from acmekit.replay.sizing import BYTES_PER_FRAME
from acmekit.replay.spec.frames import FrameLayout, frame_layout
from acmekit.replay.spec.signatures import Column

# Images are split a few at a time, so that they are still in the processor's cache when they are hashed.
_SPLIT_BYTES = 2**18

Rows = list[np.ndarray]
"""An array for each column, with a row for each item."""


@dataclasses.dataclass(frozen=True)
class DeduplicatedImages:
    """A column of images that is already split into distinct frames. A table takes it in place of an array."""

    numbers: np.ndarray
    """For each item, the rows of `frames` that make its image."""
    frames: np.ndarray
    """Contiguous rows of bytes."""

    def __getitem__(self, items: slice) -> "DeduplicatedImages":
        return DeduplicatedImages(self.numbers[items], self.frames)

    def copy(self) -> "DeduplicatedImages":
        return self  # Nobody changes its arrays.


NewRows = Sequence[np.ndarray | DeduplicatedImages]
"""The `Rows` of items that are yet to be stored."""


class ImageColumns:
    """Which of a signature's columns hold images.

    Attributes:
        layouts: How each of those splits into frames, by its index.
        by_frame_bytes: Their indices, grouped by the size of a frame.
        numbered: All the columns, with frame numbers in place of images.
    """

    def __init__(self, columns: Iterable[Column]) -> None:
        self.layouts: dict[int, FrameLayout] = {}
        self.by_frame_bytes: dict[int, list[int]] = {}
        self.numbered = list(columns)
        for index, (shape, dtype) in enumerate(self.numbered):
            if layout := frame_layout((shape, dtype)):
                self.layouts[index] = layout
                self.by_frame_bytes.setdefault(layout.frame_bytes, []).append(index)
                self.numbered[index] = (layout.outer_shape(shape), FRAME_NUMBER)

    def frame_numbers(self, rows: Rows, frame_bytes: int) -> np.ndarray:
        """The numbers of all the frames of this size that the rows refer to, as one vector."""
        return np.concatenate([rows[index] for index in self.by_frame_bytes[frame_bytes]], axis=None)

    def fill_in(self, rows: Rows, frame_bytes: int, frames: np.ndarray) -> None:
        """Replaces numbers in `rows` by views of `frames`, which has a frame for each of `frame_numbers`, in order."""
        start = 0
        for index in self.by_frame_bytes[frame_bytes]:
            layout = self.layouts[index]
            own: np.ndarray = np.ndarray(rows[index].shape + layout.frame_shape, layout.dtype, frames, start)
            rows[index] = layout.join(own)
            start += own.nbytes


class ImageStore:
    """Turns the images in a table's rows into frame numbers, and back. Other fields pass through untouched.

    Fields whose frames have the same size share a store, so a next observation costs only what is new in it.

    Attributes:
        columns: Which of the table's columns hold images.
        stores: The frames, by their size in bytes.
    """

    def __init__(self, compress: bool) -> None:
        self._store_type = CompressedFrames if compress else PlainFrames
        self.columns = ImageColumns([])
        self.stores: dict[int, FrameStore] = {}

    def allocate(self, columns: Iterable[Column]) -> None:
        """Makes the stores for a table with these fields."""
        self.columns = ImageColumns(columns)
        self.stores = {frame_bytes: self._store_type(frame_bytes) for frame_bytes in self.columns.by_frame_bytes}

    def bytes_in_use(self) -> int:
        """The memory that the frames take, with their bookkeeping."""
        return sum(store.data_bytes + len(store) * BYTES_PER_FRAME for store in self.stores.values())

    def add(self, rows: NewRows) -> Rows:
        """Stores the frames of some items, and returns their rows as the table keeps them."""
        return [self._add(index, column) for index, column in enumerate(rows)]

    def _add(self, index: int, column: np.ndarray | DeduplicatedImages) -> np.ndarray:
        if isinstance(column, DeduplicatedImages):
            return self.stores[column.frames.shape[1]].add_deduplicated(column.frames, column.numbers)
        layout = self.columns.layouts.get(index)
        if layout is None:
            return column
        numbers = [self.stores[layout.frame_bytes].add(frames) for frames in frames_in_parts(column, layout)]
        return np.concatenate(numbers).reshape(layout.outer_shape(column.shape))

    def read(self, stored: Rows) -> Rows:
        """The rows that were given to `add`. A channels-last image keeps each channel together in memory."""
        rows = list(stored)
        for frame_bytes, store in self.stores.items():
            # In one array: malloc gives several large ones back to the system, and each batch then faults them in.
            frames = store.read(self.columns.frame_numbers(stored, frame_bytes))
            self.columns.fill_in(rows, frame_bytes, frames)
        return rows

    def read_deduplicated(self, stored: Rows) -> list[np.ndarray]:
        """The same items in fewer bytes, for a network: the rows, then each store's `StoredFrames` that they number."""
        arrays = list(stored)
        for frame_bytes, store in self.stores.items():
            distinct = np.unique(self.columns.frame_numbers(stored, frame_bytes))
            for index in self.columns.by_frame_bytes[frame_bytes]:
                arrays[index] = distinct.searchsorted(stored[index]).astype(FRAME_NUMBER)
            arrays += store.read_as_stored(distinct)
        return arrays

    def release(self, columns: Rows, slots: np.ndarray) -> None:
        """Drops the references to frames of the items in these slots of the table's columns."""
        for index, layout in self.columns.layouts.items():
            numbers = columns[index][slots]
            for each in numbers if numbers.dtype.hasobject else [numbers]:
                self.stores[layout.frame_bytes].release(each.ravel())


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
