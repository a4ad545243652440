"""Faults under a supervisor, with real processes. Nodes are slow to start, so a test puts one run through several."""

import ipaddress
import re
import signal

import psutil
import pytest
from helpers import MATCH, read, rows, started, wait_until
from nodes import (
    LAUNCHPAD_MARKS,
    REVERB_MARKS,
    assert_gone,
    assert_refuses_a_client_without_the_token,
    family,
    kill,
    log_of,
    of_each,
    pid_of,
    steps_of,
    training,
    wait_while_running,
)

from acmekit.cli import main
from acmekit.runs import RunDirectory

pytestmark = pytest.mark.timeout(300)

# Each on its default engine, which for Launchpad is Reverb.
each_launcher = pytest.mark.parametrize(
    "launcher",
    ["processes", pytest.param("ray", marks=pytest.mark.long), pytest.param("launchpad", marks=LAUNCHPAD_MARKS)],
)
STALL = r"the learner is waiting for samples; actor 0 was stepping its environments \(.*orders\.py, line"


def saved_steps(out):
    return RunDirectory(out).checkpoints.latest().progress["actor_steps"]


def assert_listen_only_on_loopback(processes):
    for connections in of_each(processes, psutil.Process.net_connections):
        for connection in connections:
            if connection.status == psutil.CONN_LISTEN:
                address = ipaddress.ip_address(connection.laddr.ip)
                assert (getattr(address, "ipv4_mapped", None) or address).is_loopback


@each_launcher
def test_a_stall_is_reported_a_killed_actor_restarts_and_a_signal_saves(launcher, tmp_path):
    out = tmp_path / "run"
    number = signal.SIGINT if launcher == "processes" else signal.SIGTERM
    engine = "reverb" if launcher == "launchpad" else "memory"
    with training(tmp_path, launcher, "--stall-seconds", 1, "--save-replay") as process:
        (tmp_path / "hang").touch()
        wait_while_running(lambda: re.search(STALL, log_of(out, "run")), process)
        wait_until(lambda: not (tmp_path / "hang").exists())

        steps = steps_of(out)
        kill(out, "actor_0")
        wait_while_running(lambda: log_of(out, "actor_0").count("seed") == 2, process)
        wait_while_running(lambda: steps_of(out) > steps + 100, process)

        nodes = family(process)
        # Reverb's socket is tied to the loopback device instead.
        assert_listen_only_on_loopback([node for node in nodes if node.pid != pid_of(out, "replay")])
        assert not any("dashboard.py" in " ".join(words) for words in of_each(nodes, psutil.Process.cmdline))
        if engine == "memory":
            assert_refuses_a_client_without_the_token(out)

        process.send_signal(number)
        errors = process.communicate()[1]
        assert_gone(nodes)
    assert process.returncode == 128 + number and read(out, "summary")["status"] == "stopped"
    assert saved_steps(out) > steps and RunDirectory(out).has_snapshot(engine)
    assert re.search(STALL, errors) and re.search("blocks samples|allows samples, but only", errors)
    assert "restarting actor 0" in errors
    first, second = re.findall(r"seed (\S+) gpus (\S+)", log_of(out, "actor_0"))
    assert first[0] != second[0] and first[1] == "''"

    assert main(["resume", str(out), "--launcher", "single", "--steps", str(saved_steps(out) + 50)]) == 0
    assert read(out, "summary")["tables"]["priority_table"]["size"] > steps - 100


@each_launcher
def test_a_killed_launcher_leaves_no_node_and_the_resumed_run_fails_if_an_actor_keeps_crashing(launcher, tmp_path):
    out = tmp_path / "run"
    with training(tmp_path, launcher) as process:
        nodes = family(process)
        process.kill()
        assert_gone(nodes)
    steps = saved_steps(out)

    with training(tmp_path, launcher, "--max-restarts", 1) as process:
        (tmp_path / "crash").touch()
        errors = process.communicate()[1]
    assert f"resuming at step {steps:,}" in errors
    assert process.returncode == 1 and errors.count("restarting actor 0: KeyError") == 1
    assert "actor 0 failed again, after 1 restarts" in errors and 'raise KeyError("the simulator broke")' in errors


@pytest.mark.parametrize(
    ("launcher", "engine", "name"),
    [
        ("processes", "memory", "learner"),
        pytest.param("processes", "reverb", "replay", marks=REVERB_MARKS),
        pytest.param("launchpad", "memory", "learner", marks=LAUNCHPAD_MARKS),
    ],
)
def test_the_run_fails_at_once_when_the_learner_or_replay_dies(launcher, engine, name, tmp_path):
    out = tmp_path / "run"
    with training(tmp_path, launcher, "--replay", engine) as process:
        nodes = family(process)
        kill(out, name)
        errors = process.communicate()[1]
        assert_gone(nodes)
    assert process.returncode == 1 and f"error: {name} failed: it was killed" in errors
    assert read(out, "summary")["status"] == "failed"
    assert name == "learner" or saved_steps(out)


@pytest.mark.long
def test_an_on_policy_run_waits_once_for_a_frozen_actor_which_has_a_share_again_when_it_is_back(tmp_path):
    flags = ["--launcher", "processes", "--num-actors", 2, "--unroll-length", 8, "--eval-every", 0]

    def rollouts():
        return (read(tmp_path, "status").get("on_policy") or {}).get("rollouts", 0)

    def steps_of_the_second():
        return max((int(row["steps"]) for row in rows(tmp_path, "actors") if row["actor"] == "1"), default=0)

    with started("train", "ppo", MATCH, "--out", tmp_path, "--steps", 10**9, *flags) as process:
        wait_while_running(lambda: rollouts() > 5 and steps_of_the_second(), process)
        actor = psutil.Process(pid_of(tmp_path, "actor_1"))
        actor.send_signal(signal.SIGSTOP)
        try:
            wait_until(lambda: "did not come from actor 1" in log_of(tmp_path, "run"))
            so_far = rollouts()
            wait_until(lambda: rollouts() > so_far + 20)  # With a timeout for each, they would outlast this wait.
            steps = steps_of_the_second()
        finally:
            actor.send_signal(signal.SIGCONT)
        wait_until(lambda: steps_of_the_second() > steps + 2000)
        process.terminate()
        process.wait()
    assert {float(row["policy_lag"]) for row in rows(tmp_path, "learner")} == {0}
