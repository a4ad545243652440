"""A buffer among threads and processes, and over a long life."""

import concurrent.futures
import gc
import os
import subprocess
import sys
import threading
import weakref

import numpy as np
import psutil
import pytest
from helpers import ENGINES, needs_reverb, wait_until
from tables import BUFFER_ENGINES

from acmekit import RunError, replay
from acmekit.replay import ReplayBuffer, recipes


@pytest.fixture(params=BUFFER_ENGINES)
def engine(request):
    return request.param


@pytest.fixture
def eager_switching():
    """Has threads interrupt each other at almost every line."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def in_threads(*tasks):
    with concurrent.futures.ThreadPoolExecutor(len(tasks)) as pool:
        return [future.result() for future in [pool.submit(task) for task in tasks]]


@pytest.mark.parametrize("through", ["sample", "iterate"])
def test_threads_take_each_item_of_a_queue_once_in_whole_batches(engine, through, eager_switching):
    with ReplayBuffer(tables=[recipes.queue("t", 800, 0)], engine=engine) as buffer:
        buffer.add_batch(np.arange(800))
        take = buffer.iterate(8).__next__ if through == "iterate" else lambda: buffer.sample(8)
        taken = in_threads(*[lambda: [take().data for _ in range(25)]] * 4)
    assert np.shape(taken) == (4, 25, 8) and sorted(np.ravel(taken)) == list(range(800))


def test_threads_that_fill_a_short_queue_wait_for_one_that_reads(engine, eager_switching):
    with ReplayBuffer(tables=[recipes.queue("t", 4, 0)], engine=engine) as buffer:
        batches = buffer.iterate(2)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            writers = [pool.submit(buffer.add_batch, np.arange(start, start + 20)) for start in (0, 20)]
            read = np.concatenate([next(batches).data for _ in range(20)])
        assert [writer.result() for writer in writers] == [None, None]
    assert read[read < 20].tolist() + read[read >= 20].tolist() == list(range(40))


def test_items_held_from_a_short_draw_fill_smaller_batches_in_order(engine, monkeypatch):
    with ReplayBuffer(tables=[recipes.queue("t", 9, 0)], engine=engine) as buffer:
        buffer.add_batch(np.arange(8))
        draw = buffer.client.draw

        def draw_after_a_rival(table, count):
            monkeypatch.undo()
            draw(table, 3)
            return draw(table, count)

        monkeypatch.setattr(buffer.client, "draw", draw_after_a_rival)
        assert buffer.sample(8) is None
        assert buffer.sample(2).data.tolist() == [3, 4]
        assert [batch.data.tolist() for batch in buffer.drain(2)] == [[5, 6], [7]]


FORKING = """
import multiprocessing, sys
from acmekit import UsageError, replay

def use(call):
    try:
        call()
    except UsageError as error:
        return "spawn" in str(error)

def use_inherited(index):
    return use(calls[index])

def use_pickled(thing):
    return use(thing.tables if hasattr(type(thing), "tables") else lambda: thing.add(1))

for engine in sys.argv[1:]:
    with replay.ReplayBuffer(0, engine=engine) as buffer:
        buffer.add(1)
        batches = buffer.iterate(1)
        calls = [lambda: buffer.add(2), lambda: buffer.sample(1), lambda: len(buffer), lambda: next(batches)]
        pickled = []
        if buffer.engine == "reverb":
            client, pickled = buffer.client, [buffer, buffer.client]
            calls += [client.server_info, lambda: client.add_batch(buffer.name, [3])]
            calls += [lambda: replay.ReplayBuffer(0, engine="reverb")]
        with multiprocessing.get_context("fork").Pool(1) as pool:
            answers = pool.map_async(use_inherited, range(len(calls))).get(120)
            answers += pool.map_async(use_pickled, pickled).get(120)
        assert all(answers), answers
        buffer.add_batch(list(range(2000)))
        assert buffer.sample(1) and next(batches) and len(buffer) == 2001
"""


@pytest.mark.long
@pytest.mark.stack
def test_a_forked_process_is_told_to_use_spawn_and_nothing_is_logged():
    environment = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
    command = [sys.executable, "-W", "ignore", "-c", FORKING, *ENGINES]
    process = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=170)
    assert (process.returncode, process.stderr) == (0, "")


@pytest.mark.stack
@needs_reverb
def test_reverb_is_silent_while_a_buffer_is_open_and_only_then(capfd):
    def logged_on_sampling(client):
        client.add_batch("t", np.arange(500))
        client.discard("t", 1)
        return capfd.readouterr().err

    with ReplayBuffer(0, name="t", engine="reverb") as buffer:
        ReplayBuffer(0, engine="reverb").close()
        assert logged_on_sampling(buffer.client) == ""
    with replay.Server([recipes.uniform("t", 9)]) as server:
        assert "[reverb/" in logged_on_sampling(server.client())


@pytest.mark.long
@pytest.mark.stack
@needs_reverb
def test_episodes_of_many_lengths_keep_their_order_and_take_bounded_memory():
    lengths = range(1, 201)  # Together the episodes take 320 MB.
    step = np.zeros(4000, np.float32)
    with ReplayBuffer(tables=[recipes.evaluation("t", 20, step)], variable_length=True, engine="reverb") as buffer:
        before = psutil.Process().memory_info().rss
        for length in lengths:
            buffer.add(np.tile(step, (length, 1)))
        assert len(buffer) == 20 and psutil.Process().memory_info().rss - before < 250 * 2**20
        assert [sample.data.shape[1] for sample in buffer.drain()] == list(lengths[-20:])


def test_a_dropped_iterator_is_freed_and_takes_no_more_items(engine):
    with ReplayBuffer(tables=[recipes.queue("t", 9, 0)], engine=engine) as buffer:
        threads = set(threading.enumerate())
        batches = buffer.iterate(1)
        dataset = weakref.ref(buffer.client.datasets[-1])
        del batches
        wait_until(lambda: set(threading.enumerate()) <= threads)
        buffer.add(7)
        assert next(buffer.iterate(1)).data == 7
        gc.collect()
        assert dataset() is None


def test_a_failed_save_can_be_tried_again(engine, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with ReplayBuffer(0, engine=engine) as buffer:
        buffer.add(1)
        # A file where the engine needs a folder. Reverb first writes into one of its own.
        obstacle = next(tmp_path.glob("acmekit-replay-*"), tmp_path / "folder")
        if obstacle.exists():
            obstacle.rmdir()
        obstacle.touch()
        with pytest.raises(RunError, match="save"):
            buffer.save(tmp_path / "folder" / "saved")
        obstacle.unlink()
        buffer.add(2)
        buffer.save(tmp_path / "folder" / "saved")
    with ReplayBuffer.load(tmp_path / "folder" / "saved") as buffer:
        assert len(buffer) == 2
