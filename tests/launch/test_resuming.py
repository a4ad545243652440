"""What a resumed run keeps, and what is refused in order to keep it."""

import shutil

import pytest
from helpers import ENGINES, FIXTURES, MATCH, TINY_FLAGS, read, rows, tiny

import acmekit
from acmekit import UsageError
from acmekit.cli import main
from acmekit.runs.options import Options, for_resuming

QUICK = {"replay": "memory", "eval_episodes": 0}
QUICK_FLAGS = [*TINY_FLAGS, "--replay", "memory", "--eval-episodes", "0"]


def test_options_that_are_not_given_stay_as_saved(tmp_path):
    acmekit.run(tiny(steps=4), tmp_path, **QUICK, num_envs=2, save_replay=True, max_hours=5, eval_every=7)
    saved = read(tmp_path, "config")["options"]
    acmekit.run(tiny(steps=8), tmp_path, resume=True, eval_every=9)
    assert read(tmp_path, "config")["options"] == saved | {"eval_every": 9, "max_hours": None}


def test_a_preset_does_not_replace_a_saved_option(tmp_path):
    command = ["train", "dqn", "CartPole-v1", *QUICK_FLAGS, "--out", str(tmp_path), "--resume"]
    assert main([*command, "--num-envs", "1", "--steps", "4"]) == main([*command, "--steps", "8"]) == 0
    assert read(tmp_path, "config")["options"]["num_envs"] == 1


def test_a_run_of_nodes_started_by_hand_goes_on_in_one_process_unless_told_otherwise():
    saved = Options(launcher="manual", num_actors=8, address="host:1")
    assert for_resuming(saved, {}).items() >= {"launcher": "single", "num_actors": 1, "address": None}.items()
    assert for_resuming(saved, {"launcher": "manual"}).items() >= {"num_actors": 8, "address": "host:1"}.items()


def test_a_run_on_the_served_memory_engine_keeps_its_launcher_and_under_another_its_engine():
    saved = Options(launcher="processes", num_actors=8, replay="memory")
    for given in ({}, {"replay": "memory"}):
        assert for_resuming(saved, given).items() >= {"launcher": "processes", "num_actors": 8}.items()
    assert {for_resuming(saved, {"launcher": name})["replay"] for name in ("single", "ray", "manual")} == {"memory"}
    assert for_resuming(Options(replay="memory"), {"launcher": "ray"})["replay"] == "memory"
    assert for_resuming(Options(replay="reverb"), {"launcher": "ray"})["replay"] == ENGINES[0]


def test_a_run_whose_checkpoints_were_deleted_keeps_its_metrics(tmp_path):
    acmekit.run(tiny(steps=20), tmp_path, **QUICK)
    episodes = rows(tmp_path, "episodes")
    shutil.rmtree(tmp_path / "checkpoints")
    (tmp_path / "summary.json").unlink()  # As after a kill.
    with pytest.raises(UsageError, match="are gone"):
        acmekit.run(tiny(steps=30), tmp_path, resume=True)
    assert rows(tmp_path, "episodes") == episodes != []
    shutil.rmtree(tmp_path / "metrics")
    assert acmekit.run(tiny(steps=30), tmp_path, resume=True).actor_steps == 30


def test_no_command_overwrites_the_files_of_a_run(tmp_path, capsys):
    run = shutil.copytree(FIXTURES / "dqn", tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    before = {path: path.read_bytes() for path in run.glob("metrics/*")}
    for command, message in [
        (["resume", run, "--steps", 1000], "are gone"),
        (["report", run, "--out", tmp_path / "r.html", "--csv", run / "metrics/evaluator.csv"], "among the files"),
        (["train", "dqn", MATCH, "--out", run / "replay"], "among the files"),
        (["train", "dqn", MATCH, "--out", run], "already holds a run"),
        (["sweep", "dqn", MATCH, "--out", run], "holds a single run"),
    ]:
        assert main(list(map(str, command))) == 2 and message in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in run.glob("metrics/*")}
