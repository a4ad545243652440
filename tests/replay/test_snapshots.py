"""Which snapshot a server or a run starts from, and what it says of one that does not fit."""

import shutil

import numpy as np
import pytest
from helpers import ENGINES, needs_reverb, read, tiny, train
from tables import on

from acmekit import RunError, replay
from acmekit.replay import ReplayBuffer, recipes

AWKWARD = "sizes=[64, 64] *?\\"


def add_one_and_save(folder):
    """Starts a server on the folder, and returns the number of items that it saved."""
    with replay.Server([recipes.uniform("t", 9, 0)], snapshots=folder) as server:
        client = server.client()
        client.add_batch("t", np.array([1]))
        client.flush()
        client.snapshot()
        return client.tables()["t"].size


def checkpoints_in(folder):
    return sorted(marker.parent.name for marker in folder.rglob("DONE"))


@pytest.mark.stack
@needs_reverb
def test_a_snapshot_does_not_wait_out_its_timeout_for_a_server_that_has_gone():
    with replay.Server([recipes.uniform("t", 9, 0)]) as server:
        client = replay.Client(server.address, timeout=600)
        client.tables()
    with pytest.raises(RunError, match="went away before it had saved"):
        client.snapshot()
    with replay.Server([recipes.uniform("t", 9, 0)], port=server.port):  # The abandoned call retries until it is heard.
        client.tables()
        client.close()


@pytest.mark.stack
@needs_reverb
def test_glob_characters_in_the_path_neither_hide_a_snapshot_nor_keep_old_ones(tmp_path, monkeypatch):
    folder = tmp_path / AWKWARD / "snapshots"
    assert [add_one_and_save(folder) for _ in range(3)] == [1, 2, 3]
    assert checkpoints_in(folder) == ["000003"]
    monkeypatch.setattr("tempfile.tempdir", str(folder.parent))
    with ReplayBuffer(0, engine="reverb") as buffer:
        for number in range(2):
            buffer.add(number)
            buffer.save(folder.parent / AWKWARD)
    with ReplayBuffer.load(folder.parent / AWKWARD) as buffer:
        assert len(buffer) == 2


@pytest.mark.stack
@needs_reverb
def test_snapshots_with_reverbs_names_load_by_their_true_time_and_give_way_though_the_clock_went_back(tmp_path):
    folder = tmp_path / "snapshots"
    add_one_and_save(folder)
    shutil.copytree(folder / "000001", tmp_path / "one item")
    add_one_and_save(folder)
    (folder / "000002").rename(folder / "2999-10-25T02:10:00.123456789+01:00")
    (tmp_path / "one item").rename(folder / "2999-10-25T02:50:00.5+02:00")  # Twenty minutes earlier, in summer time.
    (folder / "notes.txt").write_text("The user's own.")
    assert [add_one_and_save(folder) for _ in range(2)] == [3, 4]
    assert checkpoints_in(folder) == ["000002"] and (folder / "notes.txt").exists()


@pytest.mark.stack
@needs_reverb
def test_a_checkpoint_that_plain_reverb_asked_for_is_the_next_to_be_loaded(tmp_path):
    add_one_and_save(tmp_path)
    with replay.Server([recipes.uniform("t", 9, 0)], snapshots=tmp_path) as server:
        server.client().reset("t")
        server.client().checkpoint()
    assert add_one_and_save(tmp_path) == 1


@pytest.mark.long
@on(ENGINES)
def test_a_run_says_when_its_snapshot_is_old_and_passes_over_one_made_with_other_settings(engine, tmp_path, capfd):
    out = tmp_path / AWKWARD

    def size_and_warnings(steps, save_replay, **settings):
        experiment = tiny(steps=steps, min_replay_size=100, **settings)
        result = train(experiment, out, resume=True, replay=engine, save_replay=save_replay, eval_episodes=0)
        warnings = [line for line in capfd.readouterr().err.splitlines() if "snapshot" in line and "warning" in line]
        return result.tables["priority_table"]["size"], "\n".join(warnings)

    assert size_and_warnings(10, True) == (10, "")
    assert size_and_warnings(20, False, learning_rate=0.1) == (20, "")
    size, warning = size_and_warnings(30, True)
    assert size == 20 and "from step 10, older than the checkpoint at step 20" in warning

    (out / "replay" / "snapshot.json").unlink()  # As the first release left a run.
    size, warning = size_and_warnings(35, True, discount=0.5)
    assert size == 5 and "starts empty" in warning and "discount was 0.99 and is now 0.5" in warning
    note = read(out, "replay/snapshot")[engine]
    assert (note["actor_steps"], note["settings"]["discount"]) == (35, 0.5)
