"""Watching runs: `status`, a sweep under way, and Acme's loggers."""

import json

import acme
import psutil
import pytest
from helpers import FIXTURES, MATCH, TINY_FLAGS, read, started, tiny, train, wait_until

import acmekit
from acmekit.cli import main
from acmekit.runs import RunDirectory
from acmekit.runs.status import ACTING, LEARNING, WAITING
from acmekit.testing import Match


def status(out, capsys):
    capsys.readouterr()
    assert main(["status", str(out), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.long
def test_a_killed_sweep_leaves_no_run_and_resumes(tmp_path, capsys):
    sweep = ["sweep", "dqn", MATCH, *TINY_FLAGS, "--replay", "memory", "--seeds", "3", "--out", str(tmp_path)]
    sweep += ["--grid", "hidden_sizes=[16],[8, 8]", "--grid", "double-q=true"]
    first, second = (tmp_path / f"hidden_sizes={sizes},double_q=true/seed3" for sizes in ("[16]", "[8,_8]"))
    with started(*sweep, "--steps", "1e9") as process:
        wait_until(lambda: read(first, "status").get("learner_steps"))
        (child,) = psutil.Process(process.pid).children()
        live = status(first, capsys)
    wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    assert live["state"] == "running" and live["tables"]["priority_table"]["samples_per_insert"] == 4
    assert read(first, "summary")["status"] == "stopped" and not second.exists()

    sweep += ["--steps", "100", "--jobs", "2"]
    assert main(sweep) == main(sweep) == 0 and "of which 2 are finished" in capsys.readouterr().out
    assert "resuming" in (first / "logs/run.log").read_text()
    assert (read(second, "config")["builder"]["config"]["hidden_sizes"], read(second, "config")["seed"]) == ([8, 8], 3)
    assert main([*sweep, "--discount", "0.5"]) == 2 and "discount 0.99, not 0.5" in capsys.readouterr().err


def test_status_tells_a_filling_replay_a_finished_run_and_a_killed_one(tmp_path, capsys):
    train(tiny(steps=100, min_replay_size=200), tmp_path / "filling", eval_episodes=0)
    assert "Replay is filling" in status(tmp_path / "filling", capsys)["verdict"]
    train(tiny(), tmp_path / "run", eval_episodes=0)
    assert status(tmp_path / "run", capsys)["time_shares"].keys() >= {ACTING, LEARNING}
    assert main(["status", str(tmp_path / "run"), "--watch"]) == 0 and "(declared 4)" in capsys.readouterr().out
    (tmp_path / "run/summary.json").unlink()
    assert status(tmp_path / "run", capsys)["state"] == "killed"


def bottleneck_of(launcher, progress, out, capsys, **options):
    """What `status` finds for a stored run that is given this launcher, these options and entries of status.json."""
    config, directory = read(FIXTURES / "dqn", "config"), RunDirectory(out)
    config["options"] |= {"launcher": launcher, **options}
    directory.write("config", config)
    directory.write("status", read(FIXTURES / "dqn", "status") | progress)
    directory.write("summary", read(FIXTURES / "dqn", "summary"))
    return status(out, capsys)["bottleneck"]


@pytest.mark.parametrize(("phase", "bottleneck"), [(ACTING, "actors"), (LEARNING, "learner"), (WAITING, "replay")])
def test_in_one_process_the_longest_phase_is_the_bottleneck(phase, bottleneck, tmp_path, capsys):
    spent = {ACTING: 1, LEARNING: 1, WAITING: 1} | {phase: 8}
    assert bottleneck_of("single", {"seconds_spent": spent}, tmp_path, capsys) == bottleneck


def test_the_flags_that_are_advised_for_more_actors_undo_those_for_one_process(tmp_path, capsys):
    bottleneck_of("single", {"seconds_spent": {ACTING: 1}}, tmp_path, capsys, overlap=False, act_on="accelerator")
    advised = status(tmp_path, capsys)["verdict"].partition(" add ")[2].removesuffix(".").split()
    assert advised == ["--launcher", "processes", "--num-actors", "2", "--overlap", "--act-on", "auto"]


@pytest.mark.parametrize("accelerator", [None, "NVIDIA H100"])
def test_only_a_learner_without_a_gpu_is_advised_to_get_one(accelerator, tmp_path, capsys):
    bottleneck_of("single", {"seconds_spent": {LEARNING: 1}, "accelerator": accelerator}, tmp_path, capsys)
    assert ("give it a GPU" in status(tmp_path, capsys)["verdict"]) == (accelerator is None)


@pytest.mark.parametrize(
    ("learner_waits", "actors_wait", "bottleneck"),
    [(8, 0.1, "actors"), (1, 0.9, "learner"), (6, 0.6, "replay"), (1, 0.1, None)],
)
def test_with_several_processes_the_side_that_does_not_wait_is_the_bottleneck(
    learner_waits, actors_wait, bottleneck, tmp_path, capsys
):
    spent = {WAITING: learner_waits, LEARNING: 10 - learner_waits}
    actors = {"actor_0": {"state": ACTING, "steps_per_second": 5, "waiting_share": actors_wait}}
    assert bottleneck_of("processes", {"seconds_spent": spent, "actors": actors}, tmp_path, capsys) == bottleneck


def test_acmes_own_loggers_plug_in(tmp_path):
    lines = []

    def terminal(label, print_fn=lines.append):
        return acme.utils.loggers.TerminalLogger(label, print_fn)

    experiment = acmekit.Experiment(tiny().builder, Match, 100, logger_factory=terminal)
    train(experiment, tmp_path, replay="memory")
    assert any(line.startswith("[Evaluator]") and "Return Mean" in line for line in lines)
