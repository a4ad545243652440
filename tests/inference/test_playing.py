"""What `eval`, `record` and `export` play: sampled actions, episodes that are cut off, and the task's own numbers."""

import gymnasium
import jax.export
import numpy as np
import pytest
from gymnasium import wrappers
from helpers import FIXTURES, rows, spec_of, train

import acmekit
from acmekit import UsageError
from acmekit.builders import CQLBuilder, DQNBuilder
from acmekit.cli import main
from acmekit.data import DataSet
from acmekit.envs import adapt
from acmekit.testing import Match, Reach
from acmekit.training.bound_builder import BoundBuilder

SMALL_PPO = {"hidden_sizes": (8,), "unroll_length": 8, "num_envs": 2, "num_epochs": 1}


class Alternate(gymnasium.Env):
    """Ends only once both actions have been taken, and shows nothing of which have."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.taken = set()
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.taken.add(int(action))
        return np.zeros(1, np.float32), -1.0, len(self.taken) == 2, False, {}


def exported(run, **options):
    function = jax.export.deserialize(bytearray(acmekit.export_policy(run, **options)))
    state = np.zeros(function.in_avals[2].shape, np.float32)
    return lambda observation, *seed: int(function.call(np.float32(observation), np.float32(0), state, *seed)[0])


def test_a_stochastic_policy_is_sampled_on_request_and_its_summary_gives_both_returns(tmp_path, capsys):
    run = tmp_path / "run"
    experiment = acmekit.Experiment.from_preset("ppo", Alternate, steps=128, **SMALL_PPO)
    result = train(experiment, run, eval_episodes=4, eval_max_steps=30, eval_every=64)
    assert (result.eval_return, result.eval_episodes_cut_off) == (-30, 4) and result.eval_return_sampled > -10
    assert "with sampled actions" in repr(result) and "cut off by --eval-max-steps: 4" in repr(result)
    assert {float(row["return_mean"]) for row in rows(run, "evaluator")} == {-30}

    assert main(["eval", str(run), "--episodes", "2"]) == 0
    assert "cut off by --eval-max-steps: 2" in capsys.readouterr().out
    sampled = acmekit.evaluate(run, sample=True)
    assert sampled["return_mean"] > -10 and sampled["return_std"] and not sampled["episodes_cut_off"]
    assert acmekit.record(run, tmp_path / "set", sample=True)["policy"]["return_mean"] > -10

    policy, function = acmekit.load_policy(run, sample=True), exported(run, sample=True)
    assert {policy([0]) for _ in range(20)} == set(policy.batch([[0]] * 20)) == {0, 1}
    assert {function([0], np.int32(seed)) for seed in range(20)} == {0, 1}
    assert function([np.nan], np.int32(0)) not in Alternate.action_space


def test_only_a_distribution_can_be_sampled(capsys):
    assert main(["eval", str(FIXTURES / "dqn"), "--sample"]) == 2
    assert "none to sample" in capsys.readouterr().err
    for builder, task, expected in [(DQNBuilder, Match, False), (CQLBuilder, Match, False), (CQLBuilder, Reach, True)]:
        agent = BoundBuilder(acmekit.Experiment(builder(), task), adapt(task()).spaces)
        assert agent.has_stochastic_policy == expected


class Kelvin(gymnasium.Env):
    """Shows temperatures around 300, and pays the one that it showed."""

    observation_space = gymnasium.spaces.Box(290, 310, (1,))
    action_space = gymnasium.spaces.Discrete(8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def look(self):
        self.shown = self.np_random.uniform(290, 310, 1).astype(np.float32)
        return self.shown

    def step(self, action):
        reward, self.time = float(self.shown[0]), self.time + 1
        return self.look(), reward, False, self.time == 10, {}


def normalised():
    environment = wrappers.NormalizeObservation(Kelvin())
    environment = wrappers.TransformObservation(environment, lambda x: np.clip(x, -1, 1), environment.observation_space)
    return wrappers.NormalizeReward(environment)


def test_a_data_set_and_an_export_are_in_the_tasks_own_numbers(tmp_path):
    run = tmp_path / "run"
    settings = SMALL_PPO | {"normalise_observations": False}
    train(acmekit.Experiment.from_preset("ppo", normalised, steps=128, **settings), run, eval_episodes=0)
    acmekit.record(run, tmp_path / "set", episodes=3)
    function, actions = exported(run), set()
    for episode in DataSet(tmp_path / "set").episodes(spec_of(Kelvin())):
        assert episode.observation.min() >= 290 and episode.reward.tolist() == episode.observation[:-1, 0].tolist()
        assert list(map(function, episode.observation[:-1])) == episode.action.tolist()
        actions.update(episode.action.tolist())
    assert len(actions) > 1

    policy = acmekit.load_policy(run)
    with pytest.raises(UsageError, match="restore_normalisers"):
        policy([300])
    with pytest.raises(UsageError, match="NormalizeObservation"):
        policy.restore_normalisers(Kelvin())


def test_a_step_that_no_kept_checkpoint_is_near_is_refused():
    with pytest.raises(UsageError, match="earliest kept checkpoint"):
        acmekit.load_policy(FIXTURES / "dqn", step=1)
