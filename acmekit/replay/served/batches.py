"""How a batch of items travels in a message: with each frame of its images only once.

Consecutive Atari transitions hold each frame eight times, so this spares the network and the server most of their work.
"""

from collections.abc import Sequence

import numpy as np

from acmekit import trees
from acmekit.replay.memory.frame_stores import FRAME_NUMBER, StoredFrames
from acmekit.replay.memory.images import DeduplicatedImages, ImageColumns, NewRows, Rows, frames_in_parts
from acmekit.replay.served import wire
from acmekit.replay.spec import signatures
from acmekit.replay.spec.frames import FrameLayout, frame_hash
from acmekit.replay.spec.samples import ReplaySample, SampleInfo
from acmekit.trees import Nest


class BatchFormat:
    """Encodes and decodes the inserts and samples of a table with this signature.

    Attributes:
        item_bytes: The size of one item in a message, if no frame repeats.
        max_items: As many as one reply can hold.
    """

    def __init__(self, signature: Nest) -> None:
        columns = signatures.columns(signature).values()
        self.item_bytes = wire.sample_bytes(signatures.num_bytes(columns))
        self.max_items = max(1, wire.MAX_MESSAGE_BYTES // self.item_bytes)
        self.dtypes = [dtype for _, dtype in columns]
        self._images = ImageColumns(columns)
        frame_columns = [((frame_bytes,), np.dtype(np.uint8)) for frame_bytes in self._images.by_frame_bytes]
        self._insert_columns = self._images.numbered + frame_columns
        self._unflatten = trees.unflattener(signature)

    def encode_insert(self, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The leaves with frame numbers in place of images, followed by the distinct frames of each size."""
        arrays = list(leaves)
        for frame_bytes, indices in self._images.by_frame_bytes.items():
            distinct = _DistinctFrames()
            for index in indices:
                arrays[index] = distinct.add(leaves[index], self._images.layouts[index])
            arrays.append(np.frombuffer(distinct.data, np.uint8).reshape(-1, frame_bytes))
        return arrays

    def decode_insert(self, arrays: Sequence[np.ndarray], count: int) -> NewRows:
        """What `encode_insert` made of `count` items, as a table takes it. Anything else raises `ValueError`."""
        for array, expected in zip(arrays, self._insert_columns, strict=True):
            received = array.shape[1:], array.dtype
            if array.dtype != expected[1] or not signatures.fits(expected, received):
                raise ValueError(f"a field of {signatures.in_words(expected)} came as {signatures.in_words(received)}")
        leaves, frames_by_size = arrays[: len(self.dtypes)], arrays[len(self.dtypes) :]
        if any(len(leaf) != count for leaf in leaves):
            raise ValueError("a field has another number of rows than there are priorities")
        rows: list[np.ndarray | DeduplicatedImages] = list(leaves)
        for indices, frames in zip(self._images.by_frame_bytes.values(), frames_by_size, strict=True):
            for index in indices:
                if not ((leaves[index] >= 0) & (leaves[index] < len(frames))).all():
                    raise ValueError("an image refers to a frame that did not come")
                rows[index] = DeduplicatedImages(leaves[index], frames)
        return rows

    def decode_samples(self, reply: wire.Message, is_deduplicated: bool) -> list[ReplaySample]:
        """The items of a reply, in the parts in which they were sampled. Each part is its info and then its rows."""
        num_parts, info_size = reply.fields["parts"], len(SampleInfo._fields)
        parts = []
        for number in range(num_parts):
            size = len(reply.arrays) // num_parts
            arrays = reply.arrays[number * size : (number + 1) * size]
            rows = self._with_images(arrays[info_size:]) if is_deduplicated else arrays[info_size:]
            parts.append(ReplaySample(SampleInfo(*arrays[:info_size]), self._unflatten(rows)))
        return parts

    def _with_images(self, arrays: Sequence[np.ndarray]) -> Rows:
        """The rows for what `ImageStore.read_deduplicated` gave."""
        rows, rest = list(arrays[: len(self.dtypes)]), iter(arrays[len(self.dtypes) :])
        for frame_bytes in self._images.by_frame_bytes:
            stored = StoredFrames(next(rest), next(rest))
            self._images.fill_in(rows, frame_bytes, stored.take(self._images.frame_numbers(rows, frame_bytes)))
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
                digest = frame_hash(frame)
                if digest not in self._numbers:
                    self._numbers[digest] = len(self._numbers)
                    self.data += frame.data
                found.append(self._numbers[digest])
        return np.array(found, FRAME_NUMBER).reshape(layout.outer_shape(images.shape))
