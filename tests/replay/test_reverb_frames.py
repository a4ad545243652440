"""Items on Reverb share their frames, and come back exactly as they went in."""

import importlib
from pathlib import Path

import jax
import numpy as np
import pytest
from tables import ON_REVERB, packed

from acmekit import replay
from acmekit.replay.spec.samples import concatenate
from acmekit.replay.tables import packed_tables

pytestmark = ON_REVERB

SIDE = 64


def as_declared(table):
    return table


def stacks(random, length, kinds=None):
    """One episode's stacks of four frames, padded with zeros. With `kinds`, the frames are drawn from so many."""
    frames = random.integers(256, size=(kinds or length, SIDE, SIDE), dtype=np.uint8)
    if kinds:
        frames = frames[random.integers(kinds, size=length)]
    frames = np.concatenate([np.zeros((3, SIDE, SIDE), np.uint8), frames])
    return np.stack([frames[step : step + 4] for step in range(length)])


def transitions(observations, n_step):
    later = np.minimum(np.arange(1, len(observations)) + n_step - 1, len(observations) - 1)
    return {"observation": observations[:-1], "next_observation": observations[later]}


def sequences(observations):
    return {
        "observation": np.stack([observations[start : start + 12] for start in range(0, len(observations) - 11, 4)])
    }


def two_cameras(observations):
    return transitions(observations, 1) | {"depth": observations[1:, -1, :40].astype(np.float32)}


MAKERS = {
    "one step": lambda observations: transitions(observations, 1),
    "six steps": lambda observations: transitions(observations, 6),
    "further apart than is remembered": lambda observations: transitions(observations, 39),
    "unstacked": lambda observations: transitions(observations[:, -1], 3),
    "channels last": lambda observations: transitions(np.moveaxis(observations, 1, -1), 2),
    "sequences": sequences,
    "sequences, channels last": lambda observations: sequences(np.moveaxis(observations, 1, -1)),
    "two cameras": two_cameras,
}


def interleaved_items(make, num_envs, length, kinds=None):
    """The numbered items of several environments that step together."""
    random = np.random.default_rng(0)
    episodes = [make(stacks(random, length, kinds)) for _ in range(num_envs)]
    items = jax.tree.map(lambda *leaves: np.stack(leaves, 1).reshape(-1, *leaves[0].shape[1:]), *episodes)
    return items | {"number": np.arange(len(items["observation"]))}


def table_for(items, name="t", sampler=None):
    signature = replay.signature(jax.tree.map(lambda leaf: leaf[0], items))
    limiter = replay.rate_limiters.MinSize(1)
    sampler = sampler or replay.selectors.Uniform()
    return replay.Table(name, sampler, replay.selectors.Fifo(), 10_000, limiter, signature=signature)


def add(client, items, batch_size):
    for start in range(0, len(items["number"]), batch_size):
        client.add_batch("t", {name: values[start : start + batch_size] for name, values in items.items()})
    client.flush()


def assert_among(sampled, items):
    for name, values in items.items():
        assert sampled[name].dtype == values.dtype
        assert np.array_equal(sampled[name], values[np.asarray(sampled["number"])]), name


@pytest.mark.parametrize(
    ("name", "storage"),
    [*((name, packed) for name in MAKERS), ("six steps", as_declared), ("two cameras", as_declared)],
)
def test_samples_are_what_two_actors_inserted(name, storage):
    different = interleaved_items(MAKERS[name], num_envs=2, length=48)
    repeating = interleaved_items(MAKERS[name], num_envs=1, length=80, kinds=12)
    repeating["number"] += len(different["number"])
    items = jax.tree.map(lambda *leaves: np.concatenate(leaves), different, repeating)
    with replay.Server([storage(table_for(items))]) as server:
        add(server.client(), different, 7)
        add(server.client(), repeating, 1)
        reader = server.client()
        assert_among(next(reader.dataset("t", 2 * len(items["number"]))).data, items)
        assert_among(concatenate(reader.draw("t", 5)).data, items)


def test_a_packed_queue_of_images_keeps_its_order_with_more_environments_than_lanes():
    items = interleaved_items(MAKERS["one step"], num_envs=260, length=3)
    queue = replay.Table.queue("t", 1_000, signature=table_for(items).info.signature)
    with replay.Server([packed(queue)]) as server:
        client = server.client()
        add(client, items, 260)
        back = next(client.dataset("t", len(items["number"]))).data
    assert list(back["number"]) == list(items["number"])
    assert_among(back, items)


@pytest.mark.parametrize(
    ("name", "storage", "copies"),
    [
        ("one step", as_declared, 4),
        ("six steps", packed, 1),
        ("sequences, channels last", packed, 1),
    ],
)
def test_a_snapshot_holds_each_frame_or_stack_once_and_loads(name, storage, copies, tmp_path):
    num_envs, length = 5, 40
    items = interleaved_items(MAKERS[name], num_envs, length)
    with replay.Server([storage(table_for(items))], snapshots=tmp_path) as server:
        client = server.client()
        add(client, items, num_envs)
        saved = sum(path.stat().st_size for path in Path(client.snapshot()).iterdir())
    # Reverb compresses the file, so stacks that happen to lie side by side in it share some frames.
    assert 0.9 < saved / (num_envs * length * SIDE**2) < 1.25 * copies
    with replay.Server([table_for(items)], snapshots=tmp_path) as server:
        assert_among(next(server.client().dataset("t", 20)).data, items)


def test_reverbs_own_clients_read_shared_frames_under_the_declared_signature():
    items = interleaved_items(MAKERS["one step"], num_envs=2, length=12, kinds=2)
    with replay.Server([table_for(items)]) as server:
        add(server.client(), items, 2)
        reverb = importlib.import_module("reverb")
        for kind in (reverb.TrajectoryDataset, reverb.TimestepDataset):
            dataset = kind.from_table_signature(server.address, "t", 10)
            assert_among(next(dataset.batch(50).as_numpy_iterator()).data, items)
        (sample,) = reverb.Client(server.address).sample("t", emit_timesteps=False, unpack_as_table_signature=True)
        assert_among(sample.data, items)


def test_packed_images_reach_a_side_table():
    items = interleaved_items(MAKERS["one step"], num_envs=1, length=5)
    tables = [table_for(items), table_for(items, "t/max_heap", replay.selectors.MaxHeap())]
    with replay.Server(packed_tables(tables)) as server:
        client = server.client()
        add(client, items, 2)
        assert_among(next(client.dataset("t/max_heap", 3)).data, items)


@pytest.mark.parametrize("storage", [as_declared, packed])
def test_a_writer_takes_on_new_environments_while_it_sends(storage):
    """Each opens a column, and Reverb segfaults if its thread is sending an item just then."""
    items = interleaved_items(lambda observations: transitions(observations[:, -1], 1), num_envs=200, length=2)
    with replay.Server([storage(table_for(items))]) as server:
        for _ in range(10):
            client = server.client()
            add(client, items, 200)
        assert client.tables()["t"].inserts == 10 * 200


def test_a_writer_takes_on_new_environments_while_the_limiter_blocks():
    items = interleaved_items(MAKERS["one step"], num_envs=4, length=3)
    queue = replay.Table.queue("t", 1, signature=table_for(items).info.signature)
    with replay.Server([packed(queue)]) as server:
        client = server.client()
        client.blocking = False
        add(client, items, 4)
        back = next(client.dataset("t", 8)).data
    assert list(back["number"]) == list(range(8))
    assert_among(back, items)


@pytest.mark.parametrize("declare", [as_declared, packed])
def test_a_batch_that_a_pause_interrupts_comes_with_its_last_item(declare):
    stacks = np.random.default_rng(0).integers(256, size=(8, 4, 32, 32), dtype=np.uint8)
    stacks[1] = stacks[1, 0]  # Items differ in their number of frames.
    with replay.Server([declare(replay.recipes.queue("t", 9, stacks[0]))]) as server:
        client = server.client()
        dataset = client.dataset("t", 4)
        client.add_batch("t", stacks[:3])
        assert not dataset.ready(0.8)  # Longer than the reader waits for an item.
        for new, expected in [(stacks[3:4], stacks[:4]), (stacks[4:], stacks[4:])]:
            client.add_batch("t", new)
            assert dataset.ready(120)
            np.testing.assert_array_equal(next(dataset).data, expected)
