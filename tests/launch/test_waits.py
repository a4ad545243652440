"""A wait for another node has a limit, and ends on a signal."""

import contextlib
import socket
import time

import pytest
from helpers import MATCH, TINY_FLAGS, left_to_3_13, read, started, tiny, train, wait_until

from acmekit import RunError, replay
from acmekit.distributed import control
from acmekit.distributed.addresses import AddressResolver
from acmekit.distributed.connection import ServedConnection
from acmekit.launch import manual
from acmekit.replay.served.server import MemoryServer
from acmekit.runs import RunDirectory, nodes
from acmekit.runs.nodes import NodeFiles, SnapshotLockHeld
from acmekit.system.stopping import Stop
from acmekit.training.weights import HeldVariables


def server_of(*channels):
    return MemoryServer(replay.MemoryClient([]), [control.spec_of(channel.name) for channel in channels])


def test_a_held_snapshot_lock_costs_a_run_its_snapshot_but_not_its_checkpoint(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(nodes, "SNAPSHOT_LOCK_SECONDS", 0.1)
    directory = RunDirectory(tmp_path)
    with directory.lock("nodes/.snapshot.lock"):
        assert train(tiny(steps=20), tmp_path, save_replay=True, eval_episodes=0).status == "finished"
    assert directory.checkpoints.count() and not directory.has_snapshot("memory")
    assert "not saving holds" in capfd.readouterr().err


def test_nobody_waits_long_for_the_snapshot_of_a_frozen_process(tmp_path, monkeypatch):
    monkeypatch.setattr(nodes, "SNAPSHOT_LOCK_SECONDS", 0.1)
    monkeypatch.setattr(nodes, "SILENT_SNAPSHOT_SECONDS", 0.3)
    directory = RunDirectory(tmp_path)
    files = NodeFiles(directory)
    with directory.lock("nodes/.snapshot.lock"):
        directory.write("nodes/saving", {"time": time.time()})
        assert files.is_saving_replay()
        with pytest.raises(SnapshotLockHeld), files.saving_replay():
            pass
        assert not files.is_saving_replay()


def test_serve_and_act_give_up_on_a_learner_that_never_comes(tmp_path):
    with pytest.raises(RunError, match=r"waited 0\.2 s for `acmekit learn`"):
        manual.serve(RunDirectory(tmp_path), Stop(), None, None, False, None, connect_seconds=0.2)
    with server_of(control.STATUS) as server, pytest.raises(RunError, match=r"waited 0\.2 s for the learner"):
        manual.act(AddressResolver(30, (server.endpoint.address,)), Stop(), 0, None, connect_seconds=0.2)


def test_a_learner_in_lockstep_gives_up_on_an_actor_that_never_reads():
    channel = control.lockstep_channel(0)
    with server_of(channel) as server, contextlib.closing(ServedConnection(server.endpoint, Stop())) as connection:
        plane = connection.control_plane()
        plane.send(channel, HeldVariables({"version": 1}))
        with pytest.raises(RunError, match=r"waited 0\.2 s for actor 0"), connection.limited(0.2, "actor 0"):
            plane.send(channel, HeldVariables({"version": 2}))


@left_to_3_13
@pytest.mark.slow
def test_a_learner_saves_and_gives_up_if_no_actor_comes(tmp_path):
    with started("serve", tmp_path):
        wait_until((tmp_path / "nodes").exists)
        with pytest.raises(RunError, match="no actor has been heard from for 5 s"):
            train(tiny(), tmp_path, launcher="manual", connect_seconds=5)
    assert read(tmp_path, "summary")["status"] == "failed" and RunDirectory(tmp_path).checkpoints.count()


@left_to_3_13
@pytest.mark.slow
def test_a_silent_ray_address_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Or Ray would swap loopback for this host's address.
    with socket.create_server(("127.0.0.1", 0)) as silent:
        flags = ["--launcher", "ray", "--ray-address", f"127.0.0.1:{silent.getsockname()[1]}", "--connect-seconds", 1]
        with started("train", "dqn", MATCH, *TINY_FLAGS, *flags, "--out", tmp_path) as run:
            assert "did not answer within 1 s" in run.communicate(timeout=60)[1] and run.returncode == 2
