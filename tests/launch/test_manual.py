"""`serve`, `learn` and `act`, started by hand."""

import contextlib
import os
import signal
import socket
import stat

import pytest
from helpers import MATCH, TINY_FLAGS, needs_reverb, read, rows, spec_of, started, tiny, train, wait_until
from nodes import (
    REVERB_MARKS,
    assert_is_in_no_file,
    assert_refuses_a_client_without_the_token,
    errors_once_ended,
    steps_of,
    task_in,
    wait_while_running,
)

from acmekit import RunError, UsageError, replay
from acmekit.cli import main
from acmekit.cli.commands.act import read_actor_request
from acmekit.launch import manual
from acmekit.replay.served.server import MemoryServer
from acmekit.runs import RunDirectory, channels
from acmekit.runs.options import RunOptions
from acmekit.system.stopping import Stop
from acmekit.testing import Match

pytestmark = pytest.mark.timeout(300)


def server_of(tables=()):
    specs = [channels.spec_of(name) for name in channels.channel_names(RunOptions())]
    return MemoryServer(replay.MemoryClient(tables), specs)


@pytest.mark.parametrize("engine", ["memory", pytest.param("reverb", marks=[*REVERB_MARKS, pytest.mark.stack])])
def test_nodes_started_in_any_order_survive_a_requeue_of_replay(engine, tmp_path):
    out, gate = tmp_path / "run", tmp_path / "gate"
    agent, environment, *settings = task_in(tmp_path)
    flags = ["--env-arg", "length=7", "--out", out, "--steps", 600, "--save-replay", "--replay", engine]
    gate.touch()  # The actor stops after 200 steps, until this is gone.
    with (
        started("act", agent, environment, "--run", out) as actor,
        started("serve", out) as first,
        started("learn", agent, environment, *settings, *flags) as learner,
    ):
        wait_while_running(lambda: steps_of(out) > 100, actor, first, learner)
        if engine == "memory":
            assert_refuses_a_client_without_the_token(out)
            assert stat.S_IMODE((out / "nodes/token").stat().st_mode) == 0o600
            token = (out / "nodes/token").read_text()

        # While the actor sleeps, replay moves, and something else takes its old port.
        actor.send_signal(signal.SIGSTOP)
        first.terminate()
        assert first.wait() == 143
        old_port = int(read(out, "nodes/address")["addresses"][0].rpartition(":")[2])
        with socket.create_server(("127.0.0.1", old_port)), started("serve", out) as second:
            gate.unlink()
            actor.send_signal(signal.SIGCONT)
            errors = errors_once_ended(out, learner, actor, second)

    assert ("replay has moved" if engine == "reverb" else "to connect again") in errors[0]
    assert "from step 0" not in errors[0] and "restored" in errors[2]
    assert {row["episode_length"] for row in rows(out, "episodes")} == {"7"}  # The actor took the learner's argument.
    summary = read(out, "summary")
    assert summary["status"] == "finished" and summary["tables"]["priority_table"]["size"] > 500
    if engine == "memory":
        assert token not in "".join(errors)
        assert_is_in_no_file(token, out)
    with started("serve", out) as late:
        assert "already finished" in late.communicate()[1] and late.returncode == 0


@pytest.mark.long
def test_nodes_follow_a_killed_server_to_its_successor_at_the_same_address(tmp_path, monkeypatch):
    monkeypatch.setenv("ACMEKIT_REPLAY_TOKEN", "for the actor, which has only the address")
    earlier, out = tmp_path / "earlier", tmp_path / "run"
    train(tiny(steps=500), earlier, save_replay=True)
    assert main(["serve", str(out), "--fallback", str(out)]) == 2

    with contextlib.ExitStack() as stack:
        first = stack.enter_context(started("serve", out, "--fallback", earlier))
        learner = stack.enter_context(started("learn", "dqn", MATCH, *TINY_FLAGS, "--out", out, "--steps", 10**9))
        (address,) = wait_until(lambda: read(out, "nodes/address"))["addresses"]
        actor = stack.enter_context(started("act", "dqn", MATCH, "--address", address, "--connect-seconds", 600))
        wait_while_running(lambda: steps_of(out) > 100, first, learner, actor)
        first.kill()
        assert "restored 500 items" in first.communicate()[1]

        second = stack.enter_context(started("serve", out, "--port", address.rpartition(":")[2]))
        assert any("serving replay" in line for line in second.stderr)
        before = steps_of(out)
        wait_while_running(lambda: steps_of(out) > before + 200, second, learner, actor)
        for node in (actor, learner):
            node.terminate()
            errors = node.communicate()[1]
            assert node.returncode == 143 and errors.count("to connect again") == 1 and "Traceback" not in errors
    assert read(out, "summary")["actor_steps"] > before + 200


@pytest.mark.long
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


def test_serve_and_act_give_up_on_a_learner_that_never_comes(tmp_path):
    with pytest.raises(RunError, match=r"waited 0\.2 s for `acmekit learn`"):
        manual.serve(RunDirectory(tmp_path), manual.ServeOptions(connect_seconds=0.2), Stop())
    with server_of() as server, pytest.raises(RunError, match=r"waited 0\.2 s for the learner"):
        flags = ["--address", server.endpoint.address, "--connect-seconds", "0.2"]
        manual.act(read_actor_request(["dqn", MATCH, *flags]), Stop())


def test_a_learner_gives_up_on_a_server_that_never_comes(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(RunError, match=f"{address} did not answer within 0.2 s"):
            train(tiny(), tmp_path, launcher="manual", address=address, connect_seconds=0.2)


def test_a_learner_saves_and_gives_up_if_no_actor_comes(tmp_path):
    experiment = tiny()
    with (
        server_of(experiment.builder.make_replay_tables(spec_of(Match()))) as server,
        pytest.raises(RunError, match="no actor has been heard from for 1 s"),
    ):
        train(experiment, tmp_path, launcher="manual", address=server.endpoint.address, connect_seconds=1)
    assert read(tmp_path, "summary")["status"] == "failed" and RunDirectory(tmp_path).checkpoints.count()


@needs_reverb
def test_a_learner_refuses_a_server_with_another_engine(tmp_path):
    with server_of() as server, pytest.raises(UsageError, match="the same --replay"):
        train(tiny(), tmp_path, launcher="manual", replay="reverb", address=server.endpoint.address)
