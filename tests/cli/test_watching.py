"""`sweep`, `status` and `export`."""

import json
import subprocess
import sys
import time

import acme
import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from helpers import FIXTURES, MATCH, TINY_FLAGS, left_to_3_13, read, started, tiny, train, wait_until

import acmekit
from acmekit.cli import main
from acmekit.runs import RunDirectory
from acmekit.runs.status import ACTING, LEARNING, WAITING
from acmekit.testing import Match


def status(out, capsys):
    capsys.readouterr()
    assert main(["status", str(out), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@left_to_3_13
@pytest.mark.slow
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


@left_to_3_13
@pytest.mark.slow
def test_status_tells_a_slow_environment_from_a_heavy_learner_and_a_killed_run(tmp_path, capsys):
    def slow():
        return gymnasium.wrappers.TransformReward(Match(), lambda reward: time.sleep(0.02) or reward)

    train(tiny(slow, 100, min_replay_size=200), tmp_path / "filling", replay="memory", eval_episodes=0)
    assert "Replay is filling" in status(tmp_path / "filling", capsys)["verdict"]
    train(tiny(slow, 250), tmp_path / "slow", replay="memory", eval_episodes=0)
    train(tiny(samples_per_insert=400), tmp_path / "heavy", replay="memory", eval_episodes=0)
    assert [status(tmp_path / name, capsys)["bottleneck"] for name in ("slow", "heavy")] == ["actors", "learner"]
    assert main(["status", str(tmp_path / "heavy"), "--watch"]) == 0 and "(declared 400)" in capsys.readouterr().out
    (tmp_path / "heavy/summary.json").unlink()
    assert status(tmp_path / "heavy", capsys)["state"] == "killed"


@pytest.mark.parametrize(
    ("learner_waits", "actors_wait", "bottleneck"),
    [(8, 0.1, "actors"), (1, 0.9, "learner"), (6, 0.6, "replay"), (1, 0.1, None)],
)
def test_with_several_processes_the_side_that_does_not_wait_is_the_bottleneck(
    learner_waits, actors_wait, bottleneck, tmp_path, capsys
):
    config, directory = read(FIXTURES / "dqn", "config"), RunDirectory(tmp_path)
    config["options"]["launcher"] = "processes"
    directory.write("config", config)
    spent = {WAITING: learner_waits, LEARNING: 10 - learner_waits}
    actors = {"actor_0": {"state": ACTING, "steps_per_second": 5, "waiting_share": actors_wait}}
    directory.write("status", read(FIXTURES / "dqn", "status") | {"seconds_spent": spent, "actors": actors})
    directory.write("summary", read(FIXTURES / "dqn", "summary"))
    assert status(tmp_path, capsys)["bottleneck"] == bottleneck


PLAYER = """
import json, sys
sys.modules.update(acmekit=None, haiku=None, acme=None)
import jax.export, numpy as np
for path, observations in json.load(sys.stdin):
    policy = jax.export.deserialize(bytearray(open(path, "rb").read()))
    state, actions = np.zeros(policy.in_avals[-1].shape, np.float32), []
    for observation in observations:
        observation = jax.tree.map(np.asarray, observation, is_leaf=lambda node: isinstance(node, list))
        action, state = policy.call(observation, np.float32("nan"), state)
        actions += [np.ravel(leaf).item() for leaf in jax.tree.leaves(action)]
    print(json.dumps(actions))
"""


@left_to_3_13
@pytest.mark.slow
def test_an_exported_policy_gives_the_same_actions_with_jax_alone(tmp_path):
    def shifted():
        task = gymnasium.wrappers.TransformObservation(Match(), lambda seen: seen + 7, spaces.Discrete(4, start=7))
        return gymnasium.wrappers.TransformAction(task, lambda action: action + 2, spaces.Discrete(4, start=-2))

    train(tiny(shifted, 600, learning_rate=0.02, discount=0.0), tmp_path / "shifted", replay="memory")
    cases = {FIXTURES / agent: read(FIXTURES, "actions")[agent]["observations"] for agent in read(FIXTURES, "actions")}
    cases[tmp_path / "shifted"] = [7, 8, 9, 10]
    for run in cases:
        assert main(["export", str(run), "--out", f"{tmp_path / run.name}.jax"]) == 0
    request = json.dumps([(f"{tmp_path / run.name}.jax", observations) for run, observations in cases.items()])
    done = subprocess.run([sys.executable, "-c", PLAYER], input=request, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    expected = [each["actions"] for each in read(FIXTURES, "actions").values()] + [[-2, -1, 0, 1]]
    for line, actions in zip(done.stdout.splitlines(), expected, strict=True):
        np.testing.assert_allclose(json.loads(line), actions, atol=1e-4)


def test_acmes_own_loggers_plug_in(tmp_path):
    lines = []

    def terminal(label, print_fn=lines.append):
        return acme.utils.loggers.TerminalLogger(label, print_fn)

    experiment = acmekit.Experiment(tiny().builder, Match, 100, logger_factory=terminal)
    train(experiment, tmp_path, replay="memory")
    assert any(line.startswith("[Evaluator]") and "Return Mean" in line for line in lines)
