"""Runs on the served memory engine. Where there is no Reverb, the other tests of this folder use it too."""

import contextlib
import os
import threading

import chex
import numpy as np
import pytest
from helpers import MATCH, TINY_FLAGS, left_to_3_13, needs_reverb, read, started, tiny, train, wait_until
from nodes import HAS_LAUNCHPAD, errors_once_ended

from acmekit import UsageError, replay
from acmekit.cli import main
from acmekit.distributed import control
from acmekit.distributed.connection import ServedConnection
from acmekit.distributed.messages import ActorReport
from acmekit.replay.served.link import Endpoint
from acmekit.replay.served.server import MemoryServer
from acmekit.system.stopping import Stop
from acmekit.training.weights import HeldVariables

pytestmark = pytest.mark.timeout(300)


@needs_reverb
@pytest.mark.slow
def test_it_works_beside_reverb_and_an_actor_finds_out_the_engine_by_itself(tmp_path):
    if HAS_LAUNCHPAD:
        train(tiny(steps=300), tmp_path, launcher="launchpad", replay="memory")
    else:
        with (
            started("learn", "dqn", MATCH, *TINY_FLAGS, "--out", tmp_path, "--steps", 300) as own,
            started("serve", tmp_path) as server,
            started("act", "dqn", MATCH, "--run", tmp_path) as actor,
        ):
            errors_once_ended(tmp_path, own, server, actor)
    summary = read(tmp_path, "summary")
    table = summary["tables"]["priority_table"]
    assert (summary["status"], summary["replay"]) == ("finished", "memory")
    assert table["inserts"] > 250 and table["samples"] == pytest.approx(4 * (table["inserts"] - 32), rel=0.15)


@needs_reverb
def test_a_learner_refuses_a_server_with_another_engine(tmp_path):
    with MemoryServer(replay.MemoryClient([])) as server, pytest.raises(UsageError, match="the same --replay"):
        train(tiny(), tmp_path, launcher="manual", replay="reverb", address=server.endpoint.address)


@left_to_3_13
@pytest.mark.slow
def test_nodes_follow_a_killed_server_to_its_successor_and_leave_with_a_message_if_there_is_none(tmp_path, monkeypatch):
    monkeypatch.setenv("ACMEKIT_REPLAY_TOKEN", "for the actor, which has only the address")
    earlier, out = tmp_path / "earlier", tmp_path / "run"
    train(tiny(steps=500), earlier, save_replay=True)
    assert main(["serve", str(out), "--fallback", str(out)]) == 2

    def steps():
        return read(out, "status").get("actor_steps", 0)

    with contextlib.ExitStack() as stack:
        first = stack.enter_context(started("serve", out, "--fallback", earlier))
        learn = ["learn", "dqn", MATCH, *TINY_FLAGS, "--out", out, "--steps", 10**9, "--connect-seconds", 20]
        learner = stack.enter_context(started(*learn))
        (address,) = wait_until(lambda: read(out, "nodes/address"))["addresses"]
        actor = stack.enter_context(started("act", "dqn", MATCH, "--address", address, "--connect-seconds", 20))
        wait_until(lambda: steps() > 100)
        first.kill()
        second = stack.enter_context(started("serve", out, "--port", address.rpartition(":")[2]))
        assert "restored 500 items" in first.communicate()[1]
        assert any("serving replay" in line for line in second.stderr)
        before = steps()
        wait_until(lambda: steps() > before + 200)
        second.kill()
        for node in (actor, learner):
            errors = node.communicate()[1]
            assert node.returncode == 1 and errors.count("to connect again") == 2 and "Traceback" not in errors
            assert f"error: the replay server at {address} did not answer within 20 s" in errors
    assert read(out, "summary")["actor_steps"] > before + 200


@left_to_3_13
def test_the_learners_samples_have_the_classes_of_its_signatures():
    @chex.dataclass
    class Item:
        x: object

    table = replay.recipes.queue("t", 9, Item(x=np.int64(0)))
    with (
        MemoryServer(replay.MemoryClient([table])) as server,
        contextlib.closing(ServedConnection(Endpoint(server.endpoint.address), Stop())) as connection,
    ):
        connection.replay_client().add_batch("t", Item(x=np.array([4])))
        assert next(connection.learner_client([table]).dataset("t", 1)).data.x.tolist() == [4]


@left_to_3_13
@pytest.mark.slow
def test_serve_says_so_when_a_refused_learner_has_removed_its_address_or_its_fallback_does_not_fit(tmp_path):
    out = tmp_path / "run"
    with started("learn", "dqn", MATCH, *TINY_FLAGS, "--out", out) as learner:
        wait_until(lambda: read(out, "config"))
        (tmp_path / "notes.txt").write_text("The user's own.")
        with started("serve", out, "--fallback", tmp_path / "notes.txt") as server:
            errors = server.communicate()[1]
            assert server.returncode == 2 and "leave out --fallback" in errors and "delete" not in errors
        with started("serve", out, env=os.environ | {"ACMEKIT_REPLAY_TOKEN": "another"}) as server:
            assert "demands a token" in learner.communicate()[1] and learner.returncode == 2
            assert "start both again" in server.communicate()[1] and server.returncode == 1


@left_to_3_13
def test_256_actors_each_get_the_weights_and_are_each_heard():
    def act(index):
        with contextlib.closing(ServedConnection(Endpoint(server.endpoint.address), Stop())) as connection:
            plane = connection.control_plane()
            has_started.release()
            version = plane.news([control.VARIABLES], 60)[control.VARIABLES].policy["version"].item()
            plane.send(control.REPORTS, ActorReport(str(index), index, 1, 1, [], version, 1, 0.0, 0.0, "stepping"))

    has_started = threading.Semaphore(0)
    channels = [control.spec_of(channel.name) for channel in (control.VARIABLES, control.REPORTS)]
    with (
        MemoryServer(replay.MemoryClient([]), channels) as server,
        contextlib.closing(ServedConnection(server.endpoint, Stop())) as own,
    ):
        actors = [threading.Thread(target=act, args=(index,), daemon=True) for index in range(256)]
        for actor in actors:
            actor.start()
            assert has_started.acquire(timeout=60)
        learner = own.control_plane()
        learner.send(control.VARIABLES, HeldVariables({"version": 7}))
        reports = learner.receive_many(control.REPORTS, 256)
        for actor in actors:
            actor.join()
    assert sorted((report.actor, report.version) for report in reports) == [(index, 7) for index in range(256)]
