"""Frames of one size, each kept once for as long as an item refers to it."""

import abc
import contextlib
import itertools
import math
import mmap
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import lz4.block
import numpy as np

from acmekit.replay.spec.frames import frame_hash

FRAME_NUMBER = np.dtype(np.int32)

_FIRST_CAPACITY = 16
_GROWTH = 1.25
_HUGE_PAGE_BYTES = 2**21
_EXPORT_BYTES = 2**22


class StoredFrames(NamedTuple):
    """Frames as a store holds them, which may be compressed."""

    data: np.ndarray
    """A row of bytes for each frame, or their LZ4 blocks one after another."""
    block_sizes: np.ndarray
    """Empty if they are not compressed."""

    def take(self, indices: np.ndarray) -> np.ndarray:
        """A new array with the bytes of the frame at each index."""
        if not len(self.block_sizes):
            return self.data.take(indices, 0)
        bounds = itertools.pairwise([0, *self.block_sizes.cumsum().tolist()])
        blocks = self.data.data
        frames = [lz4.block.decompress(blocks[start:end]) for start, end in bounds]
        return np.frombuffer(bytearray().join([frames[index] for index in indices.tolist()]), np.uint8)


class FrameStore(abc.ABC):
    """Gives each distinct frame a number, and counts the references to it. A frame is a row of bytes.

    Attributes:
        frame_bytes: The size of a frame.
    """

    def __init__(self, frame_bytes: int) -> None:
        self.frame_bytes = frame_bytes
        self._numbers: dict[int, int] = {}
        """The number of each frame, by its hash."""
        self._hashes: list[int] = []
        self._references = np.zeros(0, np.int64)
        self._free: list[int] = []

    def __len__(self) -> int:
        return len(self._numbers)

    @property
    @abc.abstractmethod
    def data_bytes(self) -> int:
        """The memory that the frames themselves take."""

    @abc.abstractmethod
    def read(self, numbers: np.ndarray) -> np.ndarray:
        """A new array with a row for the frame of each number."""

    @abc.abstractmethod
    def read_as_stored(self, numbers: np.ndarray) -> StoredFrames:
        """The frames of these numbers, still compressed if the store compresses."""

    @abc.abstractmethod
    def _write(self, number: int, frame: np.ndarray) -> None:
        """Keeps a copy of the frame under this number."""

    @abc.abstractmethod
    def _erase(self, number: int) -> None:
        """Gives up a frame."""

    @abc.abstractmethod
    def _reserve(self, capacity: int) -> None:
        """Makes room for the numbers below `capacity`."""

    def add(self, frames: np.ndarray) -> np.ndarray:
        """Adds a reference to each row of `frames`, which must be contiguous, and returns their numbers."""
        numbers = self._find_or_put(frames)
        np.add.at(self._references, numbers, 1)
        return numbers

    def add_deduplicated(self, frames: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """As `add` of `frames[rows]`, but it looks at each frame only once. The numbers have the shape of `rows`."""
        used = list(set(rows.ravel().tolist()))
        number_of_row = np.empty(len(frames), FRAME_NUMBER)
        number_of_row[used] = self._find_or_put(frames[row] for row in used)
        numbers = number_of_row[rows]
        np.add.at(self._references, numbers.ravel(), 1)
        return numbers

    def _find_or_put(self, frames: Iterable[np.ndarray]) -> np.ndarray:
        found = []
        for frame in frames:
            digest = frame_hash(frame)
            number = self._numbers.get(digest)
            if number is None:
                number = self._free.pop() if self._free else len(self._hashes)
                self._put(number, digest, frame)
            found.append(number)
        return np.array(found, FRAME_NUMBER)

    def _put(self, number: int, digest: int, frame: np.ndarray) -> None:
        if number >= len(self._references):
            capacity = _FIRST_CAPACITY + int(_GROWTH * number)
            self._reserve(capacity)
            self._references = np.pad(self._references, (0, capacity - len(self._references)))
        if number == len(self._hashes):
            self._hashes.append(digest)
        self._write(number, frame)
        self._hashes[number] = digest
        self._numbers[digest] = number

    def release(self, numbers: np.ndarray) -> None:
        """Takes away one reference for each of the numbers, and frees the frames that have none left."""
        np.subtract.at(self._references, numbers, 1)
        for number in set(numbers[self._references[numbers] == 0].tolist()):
            del self._numbers[self._hashes[number]]
            self._erase(number)
            self._free.append(number)

    def export(self) -> Iterator[list[np.ndarray]]:
        """Every frame, in parts: the numbers, the counts of references, and the frames as one LZ4 block."""
        held = self._references.nonzero()[0]
        step = max(1, _EXPORT_BYTES // self.frame_bytes)
        for start in range(0, len(held), step):
            numbers = held[start : start + step]
            block = lz4.block.compress(self.read(numbers))
            yield [numbers, self._references[numbers], np.frombuffer(block, np.uint8)]

    def restore(self, part: Sequence[np.ndarray]) -> None:
        """Stores the next of the parts that `export` gave, under the same numbers."""
        numbers, references, block = part
        frames = np.frombuffer(lz4.block.decompress(block), np.uint8).reshape(len(numbers), self.frame_bytes)
        for number, frame in zip(numbers.tolist(), frames, strict=True):
            unused = range(len(self._hashes), number)
            self._free += unused
            self._hashes += [0] * len(unused)
            self._put(number, frame_hash(frame), frame)
        self._references[numbers] = references


class PlainFrames(FrameStore):
    """Frames as the rows of one array. It lies in mapped memory, which Linux can enlarge without a copy."""

    def __init__(self, frame_bytes: int) -> None:
        super().__init__(frame_bytes)
        self._memory = mmap.mmap(-1, frame_bytes, flags=mmap.MAP_PRIVATE)

    @property
    def data_bytes(self) -> int:
        return len(self) * self.frame_bytes

    def read(self, numbers: np.ndarray) -> np.ndarray:
        return self._as_array().take(numbers, 0)

    def read_as_stored(self, numbers: np.ndarray) -> StoredFrames:
        return StoredFrames(self.read(numbers), np.zeros(0, np.int64))

    def _as_array(self) -> np.ndarray:
        """A view that must not be kept, as the memory cannot be enlarged while there is one."""
        capacity = len(self._memory) // self.frame_bytes
        return np.frombuffer(self._memory, np.uint8, capacity * self.frame_bytes).reshape(capacity, self.frame_bytes)

    def _write(self, number: int, frame: np.ndarray) -> None:
        start = number * self.frame_bytes
        self._memory[start : start + self.frame_bytes] = frame.data

    def _erase(self, number: int) -> None:
        """Nothing to free: the next new frame overwrites its row."""

    def _reserve(self, capacity: int) -> None:
        size = math.ceil(capacity * self.frame_bytes / _HUGE_PAGE_BYTES) * _HUGE_PAGE_BYTES
        if sys.platform == "linux":
            self._memory.resize(size)
            with contextlib.suppress(OSError):  # Some kernels have no huge pages, which only save time.
                self._memory.madvise(mmap.MADV_HUGEPAGE)
        else:
            larger = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            larger.write(self._memory)
            self._memory = larger


class CompressedFrames(FrameStore):
    """Each frame as an LZ4 block."""

    def __init__(self, frame_bytes: int) -> None:
        super().__init__(frame_bytes)
        self._blocks: list[bytes] = []

    @property
    def data_bytes(self) -> int:
        return sum(map(len, self._blocks))

    def read(self, numbers: np.ndarray) -> np.ndarray:
        wanted = numbers.tolist()
        decompressed = {number: lz4.block.decompress(self._blocks[number]) for number in set(wanted)}
        joined = bytearray().join([decompressed[number] for number in wanted])
        return np.frombuffer(joined, np.uint8).reshape(len(wanted), self.frame_bytes)

    def read_as_stored(self, numbers: np.ndarray) -> StoredFrames:
        blocks = [self._blocks[number] for number in numbers.tolist()]
        return StoredFrames(np.frombuffer(b"".join(blocks), np.uint8), np.fromiter(map(len, blocks), np.int64))

    def _write(self, number: int, frame: np.ndarray) -> None:
        self._blocks[number] = lz4.block.compress(frame)

    def _erase(self, number: int) -> None:
        self._blocks[number] = b""

    def _reserve(self, capacity: int) -> None:
        self._blocks += [b""] * (capacity - len(self._blocks))
