"""Which fields of an item hold images, and how those split into frames, which an engine can then store once each.

A frame is one channel of one image. The split is a guess from the field's shape, but splitting and joining lose
nothing, so a wrong guess only means that fewer repeats are found.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import xxhash

from acmekit.replay.spec.signatures import Column

# Keeping track of a frame takes about 200 bytes, which smaller ones would not repay.
_MIN_FRAME_BYTES = 512
_MIN_SIDE = 8
_USUAL_ASPECT_RATIO = 2


class FrameLayout(NamedTuple):
    """How a field of shape `[..., *frame_shape, *channels]` splits into frames.

    The leading axes may be time, a channels-first stack, or both.
    """

    frame_shape: tuple[int, ...]
    channels: tuple[int, ...]
    """The axes after the frame's, as in a channels-last stack. Empty if there are none."""
    dtype: np.dtype

    @property
    def frame_bytes(self) -> int:
        """The size of one frame."""
        return math.prod(self.frame_shape) * self.dtype.itemsize

    def outer_shape(self, shape: tuple[Any, ...]) -> tuple[Any, ...]:
        """A field's shape without the axes of its frames: `[..., *channels]`."""
        return shape[: -len(self.frame_shape + self.channels)] + self.channels

    def split(self, values: np.ndarray) -> np.ndarray:
        """A view of `[..., *frame_shape, *channels]` as `[..., *channels, *frame_shape]`."""
        return _move_to_end(values, len(self.frame_shape), len(self.channels))

    def join(self, frames: np.ndarray) -> np.ndarray:
        """A view that undoes `split`."""
        return _move_to_end(frames, len(self.channels), len(self.frame_shape))


def frame_layout(column: Column) -> FrameLayout | None:
    """How a field splits into frames, or None if it holds no images, or only ones too small to be worth it."""
    shape, dtype = column
    if dtype.kind not in "biuf" or 0 in shape:
        return None
    image_shape = _image_shape(shape)
    if image_shape is None:
        return None
    by_channel = FrameLayout(image_shape[:2], image_shape[2:], dtype)
    whole = FrameLayout(image_shape, (), dtype)
    return next((layout for layout in (by_channel, whole) if layout.frame_bytes >= _MIN_FRAME_BYTES), None)


def frame_hash(frame: np.ndarray) -> int:
    """A 128-bit hash of a contiguous frame. Among a billion frames, the chance that two share one is below 1e-20."""
    return xxhash.xxh3_128_intdigest(frame.data)


def _image_shape(shape: tuple[int | None, ...]) -> tuple[int, ...] | None:
    """The shape from an image's height on. Height and width are the last two neighbours that are near to square."""
    best, best_ratio = None, math.inf
    fixed: tuple[int, ...] = ()
    for size in reversed(shape):
        if size is None:
            break
        fixed = (size, *fixed)
        sides = fixed[:2]
        if len(sides) == 2 and min(sides) >= _MIN_SIDE:
            ratio = max(max(sides) / min(sides), _USUAL_ASPECT_RATIO)
            if ratio < best_ratio:
                best, best_ratio = fixed, ratio
    return best


def _move_to_end(values: np.ndarray, num_moved: int, num_after: int) -> np.ndarray:
    """Swaps the last `num_after` axes with the `num_moved` before them."""
    middle = values.ndim - num_after
    start = middle - num_moved
    return values.transpose(*range(start), *range(middle, values.ndim), *range(start, middle))
