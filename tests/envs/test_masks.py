"""Masks that come apart from the observation. In these tasks only an illegal action pays."""

import gymnasium
import haiku as hk
import jax
import numpy as np
import pettingzoo
import pytest
from awkward import Lamps, MaskByMethod, MaskInInfo
from helpers import TINY, rows, tiny, train

import acmekit
from acmekit.builders import DQNBuilder, DQNConfig, IMPALABuilder, MADDPGBuilder, R2D2Builder
from acmekit.envs import make_batch
from acmekit.testing import check_builder


def returns(out):
    return {float(row["episode_return"]) for row in rows(out, "episodes")}


def vector_of(environment, mode):
    return lambda: gymnasium.vector.SyncVectorEnv([environment], autoreset_mode=mode)


@pytest.mark.parametrize(
    "factory",
    [
        MaskInInfo,
        lambda: gymnasium.wrappers.TimeLimit(MaskByMethod(), 4),
        vector_of(MaskInInfo, "SameStep"),
        vector_of(MaskByMethod, "NextStep"),
    ],
    ids=["info", "wrapped method", "vector's info", "vector's method"],
)
def test_no_illegal_action_is_taken_in_training_or_evaluation(factory, tmp_path):
    result = train(tiny(factory, 60), tmp_path, replay="memory")
    assert returns(tmp_path) == {0.0} and result.eval_return == 0 and result.learner_steps


def test_a_network_sees_the_plain_observation_and_a_loaded_policy_takes_the_mask(tmp_path):
    def networks(spec):
        assert spec.observations.shape == Lamps().observation_space.shape
        return lambda observation: hk.Linear(spec.actions.num_values)(observation)

    experiment = acmekit.Experiment(DQNBuilder(DQNConfig(**TINY)), MaskInInfo, 40, network_factory=networks)
    train(experiment, tmp_path, replay="memory", eval_episodes=0)
    policy = acmekit.load_policy(tmp_path, experiment)
    exported = jax.export.deserialize(bytearray(acmekit.export_policy(tmp_path, experiment)))
    observation, _ = Lamps().reset()
    for legal, mask in enumerate(np.eye(len(observation), dtype=np.int8)):
        assert policy(observation, action_mask=mask) == legal
        inputs = {"observation": observation, "action_mask": mask}
        assert exported.call(inputs, np.float32(0), np.zeros(1, np.float32))[0] == legal


def test_a_builder_that_obeys_no_masks_has_plain_observations_and_its_run_keeps_them(tmp_path, caplog):
    class Own(DQNBuilder):
        obeys_action_masks = False

        def make_parts(self, random_key, networks, environment_spec):
            assert environment_spec.observations.shape == (4,)
            return super().make_parts(random_key, networks, environment_spec)

    train(tiny(MaskInInfo, 40, Own(DQNConfig(**TINY))), tmp_path, replay="memory")
    assert "obeys_action_masks = True" in caplog.text
    Own.obeys_action_masks = True
    caplog.clear()
    result = train(tiny(MaskInInfo, 60, Own(DQNConfig(**TINY))), tmp_path, resume=True)
    assert result.actor_steps == 60 and "action_mask in the environment's info is ignored" in caplog.text


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"extra": lambda self: {"legal_moves": [0]}}, "legal_moves in the environment's info is ignored"),
        ({"get_action_mask": Lamps.unlit}, "get_action_mask is ignored"),
    ],
)
def test_a_near_miss_is_warned_of(members, words, tmp_path, caplog):
    train(tiny(type("Near", (Lamps,), members), 5), tmp_path, replay="memory", eval_episodes=0)
    assert words in caplog.text


def mask_at(*times):
    return {"extra": lambda self: {"action_mask": [1] * 4} if self.time in times else {}}


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep"])
@pytest.mark.parametrize(
    ("members", "kind", "words"),
    [
        ({"action_masks": lambda self: [0]}, acmekit.UsageError, "must have 4 entries"),
        ({"action_masks": lambda self: self.board}, acmekit.UsageError, "failed after a reset: AttributeError"),
        (mask_at(0, 1, 3, 4), acmekit.RunError, "at step 2 .* gave none with this observation"),
        (mask_at(2), acmekit.RunError, "at step 2 .* gave none at its first reset"),
    ],
    ids=["wrong size", "raises", "missing", "late"],
)
def test_a_mask_that_cannot_be_obeyed_is_an_error(members, kind, words, mode, tmp_path):
    task = type("Careless", (Lamps,), members)
    with pytest.raises(kind, match=words):
        train(tiny(vector_of(task, mode) if mode else task, 5), tmp_path, replay="memory", eval_episodes=0)


def masked_steps(factory, count):
    batch = make_batch(factory, [0])
    batch.use_spaces(batch.spaces.with_masks())
    batch.reset()
    return [batch.step(np.zeros(1, np.int32))[0] for _ in range(count)]


def test_a_time_limit_needs_its_mask_and_termination_does_not():
    task = type("Ending", (Lamps,), mask_at(0, 1, 2, 3, 4))
    assert masked_steps(task, 5)[-1].last.all()
    endless = type("Endless", (task,), {"length": None})
    with pytest.raises(acmekit.RunError, match="gave none"):
        masked_steps(lambda: gymnasium.wrappers.TimeLimit(endless(), 5), 5)


def test_a_vector_that_resets_at_once_keeps_the_mask_of_a_time_limit():
    step = masked_steps(vector_of(lambda: gymnasium.wrappers.TimeLimit(MaskByMethod(), 2), "SameStep"), 2)[-1]
    assert (
        step.last.all() and (step.observation["action_mask"] == 1 - step.observation["environment_observation"]).all()
    )


@pytest.mark.parametrize("in_vector", [False, True])
def test_looking_for_masks_costs_no_episode_and_a_contact_mask_is_none(in_vector, tmp_path, caplog):
    class Levels(Lamps):
        level = contact_mask = 0

        def extra(self):
            self.level += self.time == 0
            return {"level": self.level}

    train(tiny(vector_of(Levels, "NextStep") if in_vector else Levels, 10), tmp_path, replay="memory", eval_episodes=0)
    assert [float(row["level"]) for row in rows(tmp_path, "episodes")] == [1, 2] and "mask" not in caplog.text


def test_a_reset_that_fails_is_not_tried_again(tmp_path):
    faults = [RuntimeError("already connecting"), RuntimeError("no licence")]

    class Unlicensed(Lamps):
        def choose(self):
            raise faults.pop()

    with pytest.raises(RuntimeError, match="no licence"):
        train(tiny(Unlicensed), tmp_path, replay="memory")


class Pair(pettingzoo.ParallelEnv):
    """Two players, each with lamps of its own."""

    possible_agents = ("player_0", "player_1")

    def __init__(self):
        self._games = {agent: MaskInInfo() for agent in self.possible_agents}

    def observation_space(self, agent):
        return self._games[agent].observation_space

    def action_space(self, agent):
        return self._games[agent].action_space

    def _by_agent(self, results):
        return tuple(dict(zip(self.possible_agents, part, strict=True)) for part in zip(*results, strict=True))

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self._by_agent([game.reset(seed=seed) for game in self._games.values()])

    def step(self, actions):
        result = self._by_agent([game.step(actions[agent]) for agent, game in self._games.items()])
        self.agents = [agent for agent in self.agents if not result[2][agent]]
        return result


def test_a_team_obeys_the_masks_in_its_infos(tmp_path):
    config = MADDPGBuilder.config_class(hidden_sizes=(8,), batch_size=4, min_replay_size=8)
    result = train(tiny(Pair, 60, MADDPGBuilder(config)), tmp_path, replay="memory", num_envs=1, eval_episodes=0)
    assert returns(tmp_path) == {0.0} and result.learner_steps


def test_each_agent_of_a_group_with_masks_needs_one():
    pair = Pair()
    pair._games["player_1"] = Lamps()
    with pytest.raises(acmekit.RunError, match="none for the agent 'player_1'"):
        masked_steps(lambda: pair, 0)


@pytest.mark.long
@pytest.mark.parametrize("builder", [IMPALABuilder, R2D2Builder])
def test_the_sequence_agents_obey_them_too(builder):
    class Unforgiving(MaskByMethod):
        def step(self, action):
            assert action != self.lit
            return super().step(action)

    check_builder(builder(builder.config_class(hidden_sizes=(8,), batch_size=2)), Unforgiving, engine="memory")


def test_the_masks_of_several_choices_may_come_apart():
    class Dials(Lamps):
        def action_masks(self):
            return ([1, 0], [0, 0, 1])

    def factory():
        environment = Dials()
        environment.reset()
        environment.action_space = gymnasium.spaces.MultiDiscrete([2, 3])
        environment.choose, environment.look = int, environment.observation_space.sample
        return environment

    batch = make_batch(factory, [0])
    assert batch.offers_masks()
    batch.use_spaces(batch.spaces.with_masks())
    assert batch.reset()["action_mask"].tolist() == [[1, 0, 0, 0, 1]]
