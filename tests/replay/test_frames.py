"""Images in replay: how fields split into frames."""

import numpy as np
import pytest

from acmekit.replay.spec.frames import frame_layout

UINT8 = np.dtype(np.uint8)


@pytest.mark.parametrize(
    ("shape", "frame_shape", "channels"),
    [
        ((84, 84), (84, 84), ()),
        ((84, 84, 4), (84, 84), (4,)),
        ((4, 84, 84), (84, 84), ()),
        ((121, 84, 84, 4), (84, 84), (4,)),
        ((200, 210, 160, 3), (210, 160), (3,)),
        ((4, 64, 64, 3), (64, 64), (3,)),
        ((42, 42, 3, 4), (42, 42), (3, 4)),
        ((42, 42, 12), (42, 42), (12,)),
        ((4, 32, 128), (32, 128), ()),
        ((20, 10, 10, 7), (10, 10, 7), ()),
    ],
)
def test_a_field_splits_into_the_channels_of_its_images(shape, frame_shape, channels):
    layout = frame_layout((shape, UINT8))
    assert layout == (frame_shape, channels, UINT8) == frame_layout(((None, *shape), UINT8))
    values = np.random.default_rng(0).integers(256, size=(1, *shape), dtype=UINT8)
    frames = layout.split(values)
    assert frames.shape[-len(frame_shape) :] == frame_shape
    assert np.array_equal(layout.join(frames), values)


@pytest.mark.parametrize("shape", [(), (4096,), (500, 4), (10, 10, 4), (0, 84, 84), (84, None)])
def test_vectors_and_small_images_hold_no_frames(shape):
    assert frame_layout((shape, UINT8)) is None
