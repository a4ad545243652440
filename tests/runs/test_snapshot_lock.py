"""The wait for another process's replay snapshot has a limit."""

import threading
import time

import pytest
from helpers import tiny, train

from acmekit.runs import RunDirectory, nodes
from acmekit.runs.nodes import NodeFiles, SnapshotLockHeld


def test_a_held_snapshot_lock_costs_a_run_its_snapshot_but_not_its_checkpoint(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(nodes, "SNAPSHOT_LOCK_SECONDS", 0.1)
    directory = RunDirectory(tmp_path)
    with directory.lock("nodes/.snapshot.lock"):
        assert train(tiny(steps=20), tmp_path, save_replay=True, eval_episodes=0).status == "finished"
    assert directory.checkpoints.count() and not directory.has_snapshot("memory")
    assert "not saving holds" in capfd.readouterr().err


def test_nobody_waits_long_for_the_snapshot_of_a_frozen_process(tmp_path, monkeypatch):
    monkeypatch.setattr(nodes, "SNAPSHOT_LOCK_SECONDS", 0.1)
    directory = RunDirectory(tmp_path)
    files = NodeFiles(directory)
    with directory.lock("nodes/.snapshot.lock"):
        directory.write("nodes/saving", {"time": time.time()})
        assert files.is_saving_replay()
        monkeypatch.setattr(nodes, "SILENT_SNAPSHOT_SECONDS", 0.3)
        with pytest.raises(SnapshotLockHeld), files.saving_replay():
            pass
        assert not files.is_saving_replay()


def test_a_second_node_waits_for_a_snapshot_that_is_under_way(tmp_path, monkeypatch):
    monkeypatch.setattr(nodes, "SNAPSHOT_LOCK_SECONDS", 120)
    files = NodeFiles(RunDirectory(tmp_path))
    has_entered = threading.Event()

    def save():
        with files.saving_replay():
            has_entered.set()

    second = threading.Thread(target=save)
    with files.saving_replay():
        second.start()
        assert not has_entered.wait(0.3)
    second.join()
    assert has_entered.is_set() and not files.is_saving_replay()
