"""The memory engine keeps each frame once, for just as long as an item needs it, and samples what was inserted."""

import jax
import numpy as np
import pytest
from helpers import FIXTURES, needs_reverb

from acmekit import replay
from acmekit.errors import UsageError
from acmekit.replay import ReplayBuffer, recipes
from acmekit.replay.memory import frame_stores
from acmekit.replay.spec.frames import frame_layout

UINT8 = np.dtype(np.uint8)
SIDE, STEPS, ENVS = 24, 60, 3
SCREENS = np.random.default_rng(0).integers(256, size=(STEPS + 12, ENVS, SIDE, SIDE), dtype=np.uint8)


def stacks(start, axis=1):
    """Every step's stack of four frames, with the environments interleaved."""
    return np.stack([SCREENS[start + age :][:STEPS].reshape(-1, SIDE, SIDE) for age in range(4)], axis)


def numbered(**images):
    return {"number": np.arange(STEPS * ENVS), **images}


# Each kind of item, and the steps of one environment that it spans.
KINDS = {
    "channels first": (numbered(seen=stacks(0), next_seen=stacks(1)), 5),
    "channels last, 3 steps": (numbered(seen=stacks(0, -1), next_seen=stacks(3, -1)), 7),
    "sequences": (numbered(seen=np.stack([stacks(start, -1) for start in range(5)], 1)), 8),
    "nested, unstacked": (numbered(seen={"eye": stacks(0)[:, 0]}, next_seen={"eye": stacks(1)[:, 0]}), 2),
}


def rows(items, chosen):
    return jax.tree.map(lambda leaf: leaf[chosen], items)


def stores_of(buffer):
    table = buffer.client.table(buffer.name)
    table.store_staged()
    return list(table.images.stores.values())


def num_frames(buffer):
    return sum(map(len, stores_of(buffer)))


def assert_exact(data, expected):
    for got, wanted in zip(jax.tree.leaves(data), jax.tree.leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype) and got.tobytes() == wanted.tobytes()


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


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_each_frame_is_kept_once_in_memory_and_in_a_snapshot(kind, compress, tmp_path):
    items, span = KINDS[kind]
    frames = (STEPS + span - 1) * ENVS
    with ReplayBuffer(rows(items, 0), engine="memory", compress=compress) as buffer:
        for number in range(20):
            buffer.add(rows(items, number))
        buffer.add_batch(rows(items, slice(20, -5)))
        buffer.add_batch(rows(items, slice(-5, None)))
        buffer.save(tmp_path)
        assert num_frames(buffer) == frames
    assert (tmp_path / "memory.zip").stat().st_size < 1.5 * frames * SIDE**2
    with ReplayBuffer.load(tmp_path, compress=not compress) as buffer:
        buffer.add_batch(items)
        assert num_frames(buffer) == frames
        data = buffer.sample(300).data
        assert_exact(data, rows(items, data["number"]))
        buffer.clear()
        assert num_frames(buffer) == 0


@pytest.mark.parametrize("times", [0, 2])
@pytest.mark.parametrize("remover", ["Fifo", "Lifo", "Uniform", "MinHeap"])
def test_a_frame_leaves_with_its_last_item_in_whatever_order_items_leave(remover, times, tmp_path):
    items, span = KINDS["channels last, 3 steps"]
    selectors, random = replay.selectors, np.random.default_rng(0)
    limiter, signature = replay.rate_limiters.MinSize(1), replay.signature(rows(items, 0))
    main = replay.Table(
        "t", selectors.Prioritized(1), getattr(selectors, remover)(), 9, limiter, times, signature=signature
    )
    tables = [main, recipes.max_heap(main)] if remover == "Fifo" and not times else [main]
    buffer = ReplayBuffer(tables=tables, engine="memory", min_size=1)
    for turn in range(40):
        chosen = random.integers(STEPS * ENVS, size=random.integers(2, 14))
        buffer.add_batch(rows(items, chosen), random.random(len(chosen)))
        if turn % 10 == 9:
            buffer.save(tmp_path)
            buffer = ReplayBuffer.load(tmp_path)
        for table in reversed(tables):
            sample = buffer.sample(1, table.name)
            assert_exact(sample.data, rows(items, sample.data["number"]))
        buffer.client.mutate_priorities("t", deletes=sample.info.key[: turn % 2])
        held = [number for part in buffer.client.table("t").export() for number in part[3]]
        assert num_frames(buffer) == len({number + ENVS * age for number in held for age in range(span)})
    assert len(stores_of(buffer)[0]._hashes) <= 2 * 9 * span  # Freed rows were used again.


@pytest.mark.parametrize("compress", [False, True])
def test_samples_keep_every_bit_and_belong_to_the_caller(compress):
    depth = np.zeros((4, 16, 16), np.float32)
    depth[1:, 5, 5] = -0.0, np.nan, 1e-45
    items = {"depth": depth, "same bytes": depth.view(np.uint8).reshape(4, 32, 32), "mask": SCREENS[:4, 0] > 9}
    items["widened"] = SCREENS[:4, 0, ::-1].astype(np.int32)
    table = recipes.evaluation("t", 9, rows(items, 0))
    with ReplayBuffer(tables=[table], engine="memory", compress=compress) as buffer:
        for _ in range(2):
            written = jax.tree.map(np.array, items) | {"widened": SCREENS[:4, 0, ::-1].copy()}
            buffer.add_batch(written)
            for leaf in written.values():
                leaf[:] = 1
        for data in (sample.data for sample in buffer.drain(4)):
            assert_exact(data, items)
            for leaf in data.values():
                leaf[:] = 1


def test_episodes_of_any_length_share_their_frames(tmp_path):
    episodes = [stacks(0, -1)[::ENVS][:length] for length in (9, 0, 5, 2)]
    table = recipes.evaluation("t", 3, episodes[0][0])
    with ReplayBuffer(tables=[table], variable_length=True, engine="memory") as buffer:
        for episode in episodes:
            buffer.add(episode)
        assert num_frames(buffer) == 5 + 3
        buffer.save(tmp_path)
    with ReplayBuffer.load(tmp_path) as buffer:
        assert_exact([sample.data[0] for sample in buffer.drain()], episodes[1:])
        assert num_frames(buffer) == 0


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_frames_survive_the_growth_of_their_memory(platform, monkeypatch):
    monkeypatch.setattr(frame_stores.sys, "platform", platform)
    frames = np.random.default_rng(0).integers(256, size=(100, 100_000), dtype=np.uint8)
    store = frame_stores.PlainFrames(100_000)
    assert np.array_equal(store.read(store.add(frames)), frames)


def test_compression_shrinks_plain_pictures_and_is_saved_with_the_buffer(tmp_path):
    pictures = np.zeros((50, 84, 84), np.uint8)
    pictures[np.arange(50), np.arange(50)] = 255
    with ReplayBuffer(pictures[0], engine="memory", compress=True) as buffer:
        buffer.add_batch(pictures)
        buffer.save(tmp_path)
    with ReplayBuffer.load(tmp_path) as buffer:
        assert stores_of(buffer)[0].data_bytes < pictures.nbytes / 20


@needs_reverb
def test_compression_is_refused_where_reverb_would_not_compress():
    main = recipes.prioritized("t", 9, SCREENS[0])
    with pytest.raises(UsageError, match="side tables"):
        ReplayBuffer(tables=[main, recipes.max_heap(main)], compress=True, engine="reverb")


def test_a_buffer_that_release_0_1_0_saved_loads_with_each_frame_once():
    with ReplayBuffer.load(FIXTURES.with_name("buffer-of-whole-images")) as buffer:
        assert num_frames(buffer) == 6
        data = next(buffer.drain(4)).data
    shades = np.arange(4)[:, None, None, None] + np.arange(2)
    assert data["seen"].shape == (4, SIDE, SIDE, 2) and data["step"].tolist() == [0, 1, 2, 3]
    assert (data["seen"] == shades).all() and (data["next_seen"] == shades + 1).all()
