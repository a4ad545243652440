"""Faults, with real processes under each launcher. Starting nodes is slow, so a test puts one run through several."""

import ipaddress
import re
import signal

import psutil
import pytest
from helpers import ENGINES, needs_reverb, read, wait_until
from nodes import HAS_LAUNCHPAD, assert_gone, family, kill, pid_of, training

from acmekit.cli import main
from acmekit.replay import has_reverb
from acmekit.runs import RunDirectory

# The two stacks with Reverb share the launchers out, so that each launcher meets every fault once on each engine.
FAULTY = ["launchpad", "ray"] if HAS_LAUNCHPAD else ["processes"]
if not has_reverb():
    FAULTY.append("ray")
pytestmark = [pytest.mark.parametrize("launcher", FAULTY), pytest.mark.slow, pytest.mark.timeout(300)]


def saved_steps(out):
    return RunDirectory(out).checkpoints.latest().progress["actor_steps"]


def test_a_stall_is_reported_a_killed_actor_restarts_and_a_signal_saves(launcher, tmp_path):
    out, number = tmp_path / "run", signal.SIGINT if launcher == "processes" else signal.SIGTERM
    with training(tmp_path, launcher, "--stall-seconds", 3, "--save-replay") as process:
        (tmp_path / "hang").touch()
        wait_until(lambda: "orders.py, line" in (out / "logs/run.log").read_text())
        killed = kill(out, "actor_0")
        wait_until(
            lambda: (
                pid_of(out, "actor_0") not in (killed, None)
                and (out / "logs/actor_0.log").read_text().count("seed") == 2
            )
        )
        steps = read(out, "status")["actor_steps"]
        wait_until(lambda: read(out, "status")["actor_steps"] > steps + 100)
        nodes = family(process)
        listening = [
            ipaddress.ip_address(each.laddr.ip)
            for node in nodes
            if node.pid != pid_of(out, "replay")  # Reverb's socket is tied to the loopback device instead.
            for each in node.net_connections()
            if each.status == psutil.CONN_LISTEN
        ]
        assert all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in listening)
        assert not any("dashboard.py" in " ".join(node.cmdline()) for node in nodes)
        process.send_signal(number)
        assert_gone(nodes)
        errors = process.communicate()[1]
    assert process.returncode == 128 + number and read(out, "summary")["status"] == "stopped"
    assert saved_steps(out) > steps and RunDirectory(out).has_snapshot(ENGINES[0])
    assert "the learner is waiting for samples; actor 0 was stepping its environments" in errors
    assert re.search("blocks samples|allows samples, but only", errors) and "restarting actor 0" in errors
    first, second = (line.split() for line in (out / "logs/actor_0.log").read_text().splitlines() if "seed" in line)
    assert first[1] != second[1] and first[3] == "''"

    assert main(["resume", str(out), "--launcher", "single", "--steps", str(saved_steps(out) + 50)]) == 0
    assert read(out, "summary")["tables"]["priority_table"]["size"] > steps - 100


def test_a_killed_launcher_leaves_no_node_and_the_resumed_run_stops_when_its_learner_dies(launcher, tmp_path):
    out = tmp_path / "run"
    with training(tmp_path, launcher) as process:
        nodes = family(process)
        process.kill()
        assert_gone(nodes)
    steps = saved_steps(out)
    with training(tmp_path, launcher) as process:
        nodes = family(process)
        kill(out, "learner")
        assert_gone(nodes)
        errors = process.communicate()[1]
    assert f"resuming at step {steps:,}" in errors and "error: learner failed: it was killed" in errors
    assert process.returncode == 1 and read(out, "summary")["status"] == "failed"


@needs_reverb  # The memory engine has no process of its own.
def test_the_run_stops_and_saves_when_replay_dies(launcher, tmp_path):
    with training(tmp_path, launcher) as process:
        nodes = family(process)
        kill(tmp_path / "run", "replay")
        assert_gone(nodes)
        errors = process.communicate()[1]
    assert process.returncode == 1 and "error: replay failed: it was killed" in errors and saved_steps(tmp_path / "run")


def test_an_actor_that_keeps_crashing_fails_the_run_with_its_traceback(launcher, tmp_path):
    with training(tmp_path, launcher, "--max-restarts", 1) as process:
        (tmp_path / "always").touch()
        errors = process.communicate()[1]
    assert process.returncode == 1 and errors.count("restarting actor 0: KeyError") == 1
    assert "actor 0 failed again, after 1 restarts" in errors and 'raise KeyError("the simulator broke")' in errors
