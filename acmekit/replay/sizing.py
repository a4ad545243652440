"""Estimates of the memory that an item takes once its frames are shared, made before there is any item to look at.

They serve notices and warnings. Nothing is refused for them.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import rich.filesize

from acmekit.replay import footprint
from acmekit.replay.frames import FrameLayout, frame_layout
from acmekit.replay.signatures import Column

# Bookkeeping. benchmarks/replay_bytes.py sets the estimate beside the growth of a process.
MEMORY_BYTES_PER_FRAME = 200
_REVERB_BYTES_PER_FRAME = 200
_MEMORY_BYTES_PER_REFERENCE = 4
_REVERB_BYTES_PER_REFERENCE = 16

_COLOURS = 3
_DEEPEST_STACK = 16


class Storage(NamedTuple):
    """What decides a table's memory, besides its declaration."""

    engine: str
    is_packed: bool = False
    """Whether Reverb holds the table packed."""
    sequence_period: int | None = None
    """The steps between the starts of two sequences. With None, they are taken not to overlap."""


class Estimate(NamedTuple):
    """Bytes, before compression."""

    likely: int
    """If images repeat as their shapes suggest."""
    without_repeats: int

    def __str__(self) -> str:
        text = f"about {rich.filesize.decimal(self.likely)}"
        if self.without_repeats > self.likely:
            text += f" before compression, or {rich.filesize.decimal(self.without_repeats)} if no image repeats"
        return text


def item_estimate(signature: Mapping[str, Column], storage: Storage) -> Estimate:
    """The memory that each item of a table adds."""
    if storage.engine == "memory":
        layouts = {name: layout for name, column in signature.items() if (layout := frame_layout(column))}
        per_frame, per_reference = MEMORY_BYTES_PER_FRAME, _MEMORY_BYTES_PER_REFERENCE
    else:
        names = list(signature)
        layouts = {names[place]: each for place, each in footprint.packed_frame_layouts([*signature.values()]).items()}
        per_frame, per_reference = _REVERB_BYTES_PER_FRAME, _REVERB_BYTES_PER_REFERENCE
        if not storage.is_packed or not footprint.has_fixed_size(signature.values()):
            whole = footprint.stored_bytes(signature.values(), "reverb")
            repeated = [signature[name] for name in layouts if _is_next_observation(name, signature)]
            return Estimate(whole - footprint.data_bytes(repeated), whole)

    others = [column for name, column in signature.items() if name not in layouts]
    record: Column = ((footprint.data_bytes(others),), np.dtype(np.uint8))
    likely = without_repeats = footprint.stored_bytes([record], storage.engine)
    for name, layout in layouts.items():
        num_frames = footprint.data_bytes([signature[name]]) // layout.frame_bytes
        num_new = _num_new_frames(name, layout, signature, storage.sequence_period)
        likely += num_frames * per_reference + num_new * (layout.frame_bytes + per_frame)
        without_repeats += num_frames * (per_reference + layout.frame_bytes + per_frame)
    return Estimate(likely, without_repeats)


def _is_next_observation(name: str, signature: Mapping[str, Column]) -> bool:
    """Whether a field is part of a `Transition`'s next observation, which a later item has as its observation."""
    field, separator, part = name.partition("/")
    return field == "next_observation" and signature.get(f"observation{separator}{part}") == signature[name]


def _holds_sequences(signature: Mapping[str, Column], length: int | None) -> bool:
    """Whether an item has a reward or the like for each of `length` steps, and is no transition."""
    has_number_per_step = any(shape == (length,) for shape, _ in signature.values())
    return has_number_per_step and not any(_is_next_observation(name, signature) for name in signature)


def _num_new_frames(name: str, layout: FrameLayout, signature: Mapping[str, Column], period: int | None) -> int:
    """How many of a field's frames no earlier item is likely to have."""
    if _is_next_observation(name, signature):
        return 0
    shape, _ = signature[name]
    axes = [size or 1 for size in layout.outer_shape(shape)]
    steps = 1
    if axes and _holds_sequences(signature, shape[0]):
        steps, *axes = axes
    per_step = math.prod(axes)  # A stack of colour images, a stack of grey ones, or too many channels for a stack.
    if per_step % _COLOURS == 0 and per_step <= _COLOURS * _DEEPEST_STACK:
        per_step = _COLOURS
    elif per_step <= _DEEPEST_STACK:
        per_step = 1
    return min(steps, period or steps) * per_step
