"""--wrapper, --network, --log-info, --wandb, and evaluating on a changed task."""

import functools
import json
import os
from pathlib import Path

import pytest
from helpers import MATCH, TINY_FLAGS, read, rows, started

import acmekit
from acmekit import UsageError
from acmekit.cli import main
from acmekit.config.files import import_call
from acmekit.reports import find_runs, group_runs

PARTS = """
import gymnasium, haiku as hk, jax
from acmekit.networks import DQNNetworks
from acmekit.testing import Match, Relay

class Task(Match):
    def __init__(self, length=5, api_key=None):
        self.length = length

    def _act(self, action):
        return 1.0

    def step(self, action):
        *result, _ = super().step(action)
        info = {"cost": self._time, "stats": {"success": self._time == 2}}
        return *result, info

class Affine(gymnasium.RewardWrapper):
    def __init__(self, env, times=1, plus=0):
        super().__init__(env)
        self.times, self.plus = times, plus

    def reward(self, reward):
        return self.times * reward + self.plus

class Team(Relay):
    def step(self, actions):
        *result, _ = super().step(actions)
        return *result, {agent: {"cost": 2 * index} for index, agent in enumerate(self.possible_agents)}

def forgetful(env):
    Affine(env)

def networks(spec, width=3):
    return DQNNetworks(lambda symbol: hk.nets.MLP([width, 4], name="mine")(jax.nn.one_hot(symbol, 4)))
"""
QUICK = [*TINY_FLAGS[2:], "--steps=100", "--eval-episodes=1", "--replay=memory"]
WRAPPERS = ["--wrapper", "parts.py:Affine(times=10)", "--wrapper", "parts.py:Affine(plus=1)"]


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("parts.py").write_text(PARTS)


def evaluation(capsys, *flags):
    capsys.readouterr()
    assert main(["eval", "run", "--episodes=1", "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


def test_wrappers_and_networks_are_saved_with_the_run_and_eval_can_change_the_task(capsys):
    own = [*WRAPPERS, "--network", "parts.py:networks(width=7)", "--log-info", "cost", "stats/success", "typo"]
    assert main(["train", "dqn", "parts.py:Task", *QUICK, *own, "--num-envs=2", "--out=run"]) == 0
    assert "no number named typo" in capsys.readouterr().err
    expected = {"episode_return": 55, "cost_sum": 15, "cost_mean": 3, "cost_max": 5, "stats/success_max": 1}
    assert {name: float(rows("run", "episodes")[-1][name]) for name in expected} == expected
    assert float(rows("run", "evaluator")[-1]["stats/success_mean"]) == 0.2

    assert main(["train", "dqn", "parts.py:Task", "--steps=150", "--out=run", "--resume"]) == 0
    assert main(["resume", "run", "--steps=200"]) == 0
    assert {row["episode_return"] for row in rows("run", "episodes")} == {"55.0"}
    assert read("run", "config")["changes"] == []

    Path("parts.py").unlink()
    assert evaluation(capsys)["return_mean"] == 55
    changed = evaluation(capsys, "--env-arg", "length=3")
    assert (changed["return_mean"], changed["cost_sum"], changed["actor_steps"]) == (33, 6, 200)
    assert evaluation(capsys, "--wrapper", "gymnasium.wrappers:TimeLimit(max_episode_steps=2)")["return_mean"] == 22
    assert main(["eval", "run", "--env-arg", "wind=1"]) == 2 and "wind" in capsys.readouterr().err
    tuned = acmekit.Experiment.from_preset("dqn", MATCH, steps=60, min_replay_size=32, init_from="run", eval_episodes=0)
    assert acmekit.load_policy(acmekit.run(tuned, "tuned")).params["q"]["mine/~/linear_0"]["w"].shape == (4, 7)


@pytest.mark.long
def test_other_wrappers_are_another_setting_for_resuming_and_reports(capsys):
    for name, wrappers in [("a", WRAPPERS[:2]), ("b", [])]:
        assert main(["train", "dqn", "parts.py:Task", *QUICK, *wrappers, "--save-replay", "--out", name]) == 0
    (groups,) = group_runs(find_runs(["a", "b"])).values()
    assert [group.label for group in groups] == ["DQN wrapper=Affine(times=10)", "DQN wrapper=None"]
    assert main(["train", "dqn", "parts.py:Task", *WRAPPERS, "--steps=120", "--resume", "--out=a"]) == 0
    warnings = capsys.readouterr().err
    assert "--wrapper changes from" in warnings and "replay starts empty" in warnings


@pytest.mark.long
def test_a_teams_info_is_added_up_over_every_step_and_an_infinite_argument_is_saved(capsys):
    flags = [*QUICK, "--steps=60", "--log-info", "cost", "--out=run"]
    assert main(["train", "maddpg", "parts.py:Team", *flags]) == 0
    figures = evaluation(capsys)
    assert figures["cost_sum"] == figures["episode_length"] > 1
    clip = "--wrapper=gymnasium.wrappers:ClipReward(min_reward=2, max_reward=inf)"
    assert main(["train", "dqn", "parts.py:Task", *flags, clip, "--overwrite"]) == 0
    assert evaluation(capsys)["return_mean"] == 10
    assert main(["train", "ppo", MATCH, "--network=parts.py:networks", "--out=other"]) == 2
    assert "Return SequenceNetworks" in capsys.readouterr().err


def test_a_calls_arguments_are_literals_or_bare_words():
    call = import_call(" parts.py:Affine (times=1e-3, plus=(1, 'a,b:c'), on=true, mode=rgb, x=None,) ", "wrapper")
    assert call.keywords == {"times": 0.001, "plus": (1, "a,b:c"), "on": True, "mode": "rgb", "x": None}
    assert not isinstance(import_call("parts.py:Affine()", "wrapper"), functools.partial)
    for arguments in ("(2)", "(a=1", "(a=1, a=2)", "(a=print(1))", "(**{})", "(a=1)(b=2)", "(a=" + "[" * 999):
        with pytest.raises(UsageError, match="cannot read the arguments"):
            import_call(f"parts.py:Affine{arguments}", "wrapper")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--wrapper", "Affine"], "package.module:name"),
        (["--wrapper", "parts.py:Affine,times=2"], "key=value"),
        (["--wrapper", "parts.py:Afine"], "Did you mean Affine"),
        (["--wrapper", "parts.py:Affine(time=2)"], "the wrapper Affine failed"),
        (["--wrapper", "parts.py:forgetful"], "returned None"),
        (["--network", "acmekit.networks:make_impala_networks"], "Return DQNNetworks"),
        (["--network", "parts.py:networks(depth=2)"], "cannot be called"),
    ],
)
def test_a_wrong_wrapper_or_network_is_refused(flags, message, capsys):
    assert main(["train", "dqn", MATCH, *QUICK, *flags, "--out=run"]) == 2
    assert message in capsys.readouterr().err and not Path("run").exists()


@pytest.mark.long
def test_weights_and_biases_gets_the_settings_and_the_metrics_offline(tmp_path):
    folders = {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
    environment = os.environ | folders | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    flags = [*TINY_FLAGS, *QUICK, "--env-arg=api_key=hush", "--wandb=our-project", "--out=run"]
    for command in (["train", "dqn", "parts.py:Task", *flags], ["resume", "run", "--steps=400"]):
        with started(*command, env=environment) as process:
            outputs = process.communicate()
        assert process.returncode == 0, outputs
    first, second = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert first.name != second.name  # The name is the run's id.
    assert not any(b"hush" in path.read_bytes() for path in Path("run/wandb").rglob("*") if path.is_file())
    logged = first.read_bytes()
    for word in ("our-project", "samples_per_insert", "learner/loss", "episodes/cost", "evaluator/return_mean"):
        assert word.encode() in logged


def test_weights_and_biases_without_its_extra_is_refused(monkeypatch, capsys):
    monkeypatch.setattr("acmekit.runs.options.installed_version", lambda name: None)
    assert main(["train", "dqn", MATCH, "--wandb=project"]) == 2 and "'wandb' extra" in capsys.readouterr().err
