import runpy
import sys
from pathlib import Path

import pytest
from helpers import read, started
from nodes import HAS_LAUNCHPAD

from acmekit.cli import main

SCRIPTS = Path(__file__).parents[1] / "experiments"
pytestmark = pytest.mark.long


@pytest.mark.parametrize("name", ["dqn", "sac", "r2d2", "impala", "maddpg"])
def test_a_script_runs_and_its_run_can_be_evaluated(name, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script", "--steps", "64", "--out", str(tmp_path)])
    runpy.run_path(str(SCRIPTS / f"run_{name}.py"), run_name="__main__")
    assert read(tmp_path, "summary")["status"] == "finished"
    video = ["--video", str(tmp_path / "play.gif")] if name == "maddpg" else []
    assert main(["eval", str(tmp_path), "--episodes", "1", *video]) == 0


@pytest.mark.stack
@pytest.mark.timeout(300)
def test_the_distributed_script_of_this_stack_runs(tmp_path):
    script = SCRIPTS / ("run_launchpad.py" if HAS_LAUNCHPAD else "run_apex.py")
    with started("--steps", 1500, "--out", tmp_path, program=[script]) as process:
        outputs = process.communicate()
    assert process.returncode == 0 and read(tmp_path, "summary")["status"] == "finished", outputs
    assert read(tmp_path, "summary")["learner_steps"] > 100


def test_the_optuna_search_runs_and_stops_a_trial_that_is_pruned(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["script", "--steps", "500", "--trials", "1"])
    script = runpy.run_path(str(SCRIPTS / "optuna_search.py"), run_name="__main__")
    assert "; 0 trials were pruned" in capsys.readouterr().out

    optuna = script["optuna"]
    study = optuna.create_study(
        direction="maximize", pruner=optuna.pruners.ThresholdPruner(lower=501)
    )  # Above any return.
    study.optimize(lambda trial: script["objective"](trial, 500), n_trials=1)
    (trial,) = study.trials
    assert trial.state == optuna.trial.TrialState.PRUNED and len(trial.intermediate_values) < 5
