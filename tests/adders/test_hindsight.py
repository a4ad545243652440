"""Relabelled transitions, against what the environment itself gives when an episode is played again with that goal."""

import dataclasses
import itertools

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from helpers import ENGINES, TINY, client_of, drain, queue, rows, spec_of, tiny, train

import acmekit
from acmekit import UsageError, replay
from acmekit.adders import HindsightAdder, NStepAdder
from acmekit.builders import DQNBuilder, DQNConfig, SACBuilder, SACConfig
from acmekit.envs import make_batch
from acmekit.envs.goals import goals_of
from acmekit.testing import BitFlip, Match, check_builder

GAMMA = 0.9


class Walk(gymnasium.Env):
    """A walk from 0, with a cliff at -3 and a cost for going right that only the info tells. It sees its history."""

    action_space = spaces.Discrete(2)
    ends_at_goal = True

    def __init__(self):
        place = spaces.Discrete(21, start=-10)
        history = spaces.Box(-1, 1, (7,), np.int8)
        self.observation_space = spaces.Dict(observation=history, achieved_goal=place, desired_goal=place)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = options["goal"] if options else self.np_random.choice([-1, 1, 2])
        self.moves = []
        return self.observe(), {}

    def observe(self):
        history = np.int8(self.moves + [0] * (7 - len(self.moves)))
        return {"observation": history, "achieved_goal": sum(self.moves), "desired_goal": self.goal}

    def step(self, action):
        action = int(action)
        self.moves.append(2 * action - 1)
        place, info = sum(self.moves), {"cost": 0.25 * action}
        terminated = place == -3 or (self.ends_at_goal and place == self.goal)
        return self.observe(), self.compute_reward(place, self.goal, info), terminated, len(self.moves) == 7, info

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (5.0 if achieved_goal == desired_goal else -1.0) - info["cost"]


class Endless(Walk):
    ends_at_goal = False


class Telling(Walk):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return achieved_goal == desired_goal


class Batched(Walk):
    def compute_reward(self, achieved_goal, desired_goal, info):
        if np.ndim(achieved_goal):
            return np.where(achieved_goal == desired_goal, 5.0, -1.0) - [each["cost"] for each in info]
        if isinstance(achieved_goal, np.generic):  # Only the environment's own step passes plain numbers.
            raise TypeError("this takes batches")
        return super().compute_reward(achieved_goal, desired_goal, info)


class Placeholder(Walk):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        raise NotImplementedError


class ReadingInfos(Walk):
    """Given one info in place of an array of them, it fails with an AttributeError."""

    def step(self, action):
        alone = Walk()
        alone.goal, alone.moves = self.goal, self.moves
        return alone.step(action)

    def compute_reward(self, achieved_goal, desired_goal, infos):
        costs = [info.get("cost") for info in infos]
        return np.where(achieved_goal == desired_goal, 5.0, -1.0) - costs


class Bumpy(Walk):
    """The third step costs the same whatever the goal."""

    def step(self, action):
        observation, _, *ends, info = super().step(action)
        info |= {"bump": len(self.moves) == 3}
        return observation, self.compute_reward(sum(self.moves), self.goal, info), *ends, info

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -9.0 if info.get("bump") else super().compute_reward(achieved_goal, desired_goal, info)


def written(task, n_step, strategy, goals=3, seeds=(1, 2)):
    """The items from random actions in an environment for each seed."""
    batch, random = make_batch(lambda: gymnasium.Wrapper(task()), seeds), np.random.default_rng(0)
    for goal in (environment_goals := goals_of(batch)):
        # By now the environment has shown what happens at a goal.
        goal.explains(np.int64(0), np.int64(1), {"cost": 0}, -1.0, False)
        goal.explains(np.int64(1), np.int64(1), {"cost": 0}, 5.0, task.ends_at_goal)
    with client_of([queue()], "memory") as client:
        adder = HindsightAdder(client, n_step, GAMMA, strategy=strategy, goals=goals)
        adder.set_goals(environment_goals, 0)
        adder.add_first_batch(batch.reset(), np.ones(len(seeds), bool))
        for _ in range(60):
            actions = np.int32(random.integers(2, size=len(seeds)))
            step, observation, first = batch.step(actions)
            adder.add_batch(actions, step)
            adder.add_first_batch(observation, first)
        adder.reset()
        items = drain(client)
    return [jax.tree.map(lambda leaf, index=index: leaf[index], items) for index in range(len(items.reward))]


def moves_of(observation):
    return [move for move in observation["observation"].tolist() if move]


@pytest.mark.parametrize("task", [Walk, Endless, Telling, Batched, Placeholder, ReadingInfos, Bumpy])
@pytest.mark.parametrize(("n_step", "strategy"), [(1, "future"), (3, "future"), (3, "final"), (4, "episode")])
def test_each_item_is_what_the_environment_gives_for_its_goal(task, n_step, strategy):
    items = written(task, n_step, strategy)
    assert len(items) == 120 * (2 if strategy == "final" else 4)
    for item in items:
        before, after = moves_of(item.observation), moves_of(item.next_observation)
        assert item.observation["desired_goal"] == item.next_observation["desired_goal"]
        assert 1 <= len(after) - len(before) <= n_step and after[len(before)] == 2 * item.action - 1
        replayed = task()
        replayed.reset(options={"goal": item.observation["desired_goal"] - 10})
        replayed.moves = before.copy()
        outcomes = [replayed.step((move + 1) // 2) for move in after[len(before) :]]
        *earlier, terminated = (outcome[2] for outcome in outcomes)
        assert not any(earlier)
        assert item.reward == pytest.approx(sum(GAMMA**k * outcome[1] for k, outcome in enumerate(outcomes)), rel=1e-6)
        assert item.discount == pytest.approx(0 if terminated else GAMMA ** (len(outcomes) - 1))
    assert {item.discount == 0 for item in items} == {True, False}
    assert max(len(moves_of(item.next_observation)) - len(moves_of(item.observation)) for item in items) == n_step


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_new_goals_come_from_where_the_strategy_says(strategy):
    items = written(Endless, 1, strategy, seeds=[1])
    from_the_past = 0
    while items:  # Each episode's real steps, and then their copies.
        steps = next(index for index, item in enumerate(items) if index and not moves_of(item.observation))
        each = 1 if strategy == "final" else 3
        real, copies, items = items[:steps], items[steps : steps * (1 + each)], items[steps * (1 + each) :]
        achieved = [item.next_observation["achieved_goal"] for item in real]
        for copy in copies:
            goal, later = copy.observation["desired_goal"], achieved[len(moves_of(copy.observation)) :]
            assert goal in {"future": later, "final": achieved[-1:], "episode": achieved}[strategy]
            from_the_past += goal not in later
    assert bool(from_the_past) == (strategy == "episode")


class WithoutRewards(BitFlip):
    compute_reward = property()


class UnfinishedRewards(BitFlip):
    def step(self, action):
        return self._observe(), -1.0, False, True, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        raise NotImplementedError


class OwnGoal(BitFlip):
    """Right for every real step, but it pays for the episode's goal whatever it is given."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(np.array_equal(achieved_goal, info.get("goal", self._goal)))

    def step(self, action):
        *outcome, info = super().step(action)
        return *outcome, info | {"goal": self._goal}


def with_a_rare_penalty():
    """One step in fifty costs more than compute_reward says, as a crash might."""
    steps = itertools.count(1)
    return gymnasium.wrappers.TransformReward(BitFlip(), lambda reward: reward - 100 * (next(steps) % 50 == 0))


def doubled():
    return gymnasium.wrappers.TransformReward(BitFlip(), lambda reward: 2 * reward)


class OwnAdder(DQNBuilder):
    def make_adder(self, replay_client, environment_spec=None, policy=None):
        return NStepAdder(replay_client)


@pytest.mark.parametrize(
    ("experiment", "message"),
    [
        (tiny(Match, hindsight=True), r"(?s)achieved_goal and a desired_goal.*is no Dict.*leave out --hindsight"),
        (tiny(WithoutRewards, hindsight=True), r"compute_reward.*WithoutRewards has none"),
        (tiny(BitFlip, builder=OwnAdder(DQNConfig(**TINY, hindsight=True))), "ignored by the NStepAdder"),
        (tiny(UnfinishedRewards, hindsight=True), "UnfinishedRewards has none"),
    ],
)
def test_what_cannot_be_relabelled_is_refused(experiment, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        train(experiment, tmp_path / "run", replay="memory")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (OwnGoal, "ignores the goal"),
        (doubled, "paid something other than"),
        (with_a_rare_penalty, "paid something other than"),
    ],
)
def test_a_reward_that_would_teach_wrong_is_refused_before_the_first_update(task, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        train(tiny(task, 1000, hindsight=True, min_replay_size=400), tmp_path)
    assert not rows(tmp_path, "learner")


@pytest.mark.parametrize("setting", [{"hindsight_goals": 8}, {"dataset_share": 0.5}])
def test_a_setting_of_an_option_that_is_off_is_refused(setting):
    with pytest.raises(UsageError, match=r"without (hindsight|dataset)"):
        acmekit.Experiment.from_preset("dqn", "acmekit.testing:BitFlip", **setting)


def test_a_config_that_declares_hindsight_again_changes_its_default():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Relabelling(DQNConfig):
        hindsight: bool = True

    assert DQNBuilder(Relabelling()).uses_goals


def test_an_achieved_goal_outside_the_region_of_the_desired_ones_stays_as_it_is():
    task = Slide()
    narrow = spaces.Box(0, 1, (2,), np.float64)
    task.observation_space = spaces.Dict({**task.observation_space, "desired_goal": narrow})
    (goal,) = goals_of(make_batch(lambda: task, [0]))
    assert goal.decode(np.float32([[-3, 2]])).tolist() == [[-3, 2]]


class CostsAlone(BitFlip):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0


class PaidAtTheEnd(BitFlip):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(info.get("is_last", False) and np.array_equal(achieved_goal, desired_goal))

    def step(self, action):
        observation, *_ = super().step(action)
        info = {"is_last": self._time == 120}
        return observation, self.compute_reward(self._state, self._goal, info), False, info["is_last"], info


class NeverEnding(BitFlip):
    def step(self, action):
        observation, reward, *_ = super().step(action)
        return observation, reward, False, False, {}


def items_so_far(task, size, steps):
    """How many items have been written after each step of a batch."""
    batch, counts = make_batch(task, range(size)), []
    with client_of([queue()], "memory") as client:
        adder = HindsightAdder(client)
        adder.set_goals(goals_of(batch), 0)
        adder.add_first_batch(batch.reset(), np.ones(size, bool))
        for actions in np.random.default_rng(0).integers(15, size=(steps, size), dtype=np.int32):
            step, observation, first = batch.step(actions)
            adder.add_batch(actions, step)
            adder.add_first_batch(observation, first)
            counts.append(client.written["priority_table"])
    return counts


@pytest.mark.parametrize("task", [CostsAlone, PaidAtTheEnd])
def test_a_reward_that_seldom_or_never_reads_the_goal_and_still_teaches_is_accepted(task):
    assert items_so_far(task, 4, 120)[-1] == 5 * 4 * 120


def test_endless_episodes_write_real_transitions_at_once_and_most_copies_soon():
    counts = items_so_far(NeverEnding, 3, 400)
    assert counts[:3] == [3, 6, 9]
    assert all(count >= 0.8 * 5 * 3 * steps for steps, count in enumerate(counts, 1) if steps >= 200)


class OwnTable(DQNBuilder):
    def make_replay_tables(self, environment_spec, policy=None):
        limiter, selectors = replay.ratio_limiter(self.config), replay.selectors
        return [replay.Table("priority_table", selectors.Uniform(), selectors.Fifo(), 10_000, limiter)]


def test_a_subclasses_own_table_counts_real_steps_as_its_parents_does():
    config, spec = DQNConfig(hindsight=True, hindsight_goals=3), spec_of(BitFlip())
    own, parents = (replay.describe(cls(config).make_replay_tables(spec)[0]) for cls in (OwnTable, DQNBuilder))
    assert (own.min_size, own.samples_per_insert) == (parents.min_size, parents.samples_per_insert) == (4_000, 8)


class Halves(gymnasium.ObservationWrapper):
    """Bit flipping, with each goal as a Dict of two parts."""

    def __init__(self):
        super().__init__(BitFlip(6))
        goal = spaces.Dict(left=spaces.MultiBinary(2), right=spaces.MultiBinary(4))
        self.observation_space = spaces.Dict(achieved_goal=goal, desired_goal=goal)

    def observation(self, observation):
        return {key: {"left": observation[key][:2], "right": observation[key][2:]} for key in self.observation_space}

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return all(np.array_equal(achieved_goal[half], desired_goal[half]) for half in ("left", "right"))

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0


def test_goals_that_are_a_dict_are_relabelled_and_learned(tmp_path):
    config = DQNConfig(**FLIPPING, hindsight=True, learning_rate=3e-3, target_update_period=50)
    train(acmekit.Experiment(DQNBuilder(config), Halves, 2500), tmp_path, eval_episodes=50, num_envs=4)
    assert float(rows(tmp_path, "evaluator")[-1]["is_success"]) > 0.8


FLIPPING = {"min_replay_size": 200, "epsilon_decay_steps": 1000, "n_step": 1, "discount": 0.9, "hidden_sizes": (128,)}


def test_with_hindsight_dqn_flips_eight_bits_at_the_ratio_that_it_was_given(tmp_path):
    config = DQNConfig(**FLIPPING, hindsight=True, learning_rate=3e-3, target_update_period=50)
    result = train(
        acmekit.Experiment(DQNBuilder(config), lambda: BitFlip(8), 5000), tmp_path, eval_episodes=50, num_envs=4
    )
    assert float(rows(tmp_path, "evaluator")[-1]["is_success"]) > 0.8
    assert result.learner_steps == pytest.approx((5000 - 200) * 32 / 64, rel=0.02)


class Slide(gymnasium.Env):
    """A point that has ten steps to come within 0.1 of a goal in the plane, and to stay there."""

    action_space = spaces.Box(-0.3, 0.3, (2,))
    observation_space = spaces.Dict(
        dict.fromkeys(["observation", "achieved_goal", "desired_goal"], spaces.Box(-4, 4, (2,)))
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = np.float32(self.np_random.uniform(-1, 1, (2, 2)))
        self.time = 0
        return self.observe(), {}

    def observe(self):
        return {"observation": self.place, "achieved_goal": self.place, "desired_goal": self.goal}

    def step(self, action):
        self.place, self.time = self.place + action, self.time + 1
        reward = self.compute_reward(self.place, self.goal, {})
        return self.observe(), reward, False, self.time == 10, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -float(np.linalg.norm(achieved_goal - desired_goal) > 0.1)


@pytest.mark.long
def test_with_hindsight_sac_reaches_goals_in_the_plane(tmp_path):
    small = {"hidden_sizes": (64, 64), "batch_size": 64, "samples_per_insert": 64, "min_replay_size": 300}
    config = SACConfig(**small, hindsight=True, discount=0.9, initial_temperature=0.05, learning_rate=3e-3)
    check_builder(SACBuilder(config), Slide, engine=ENGINES[0])
    train(acmekit.Experiment(SACBuilder(config), Slide, 5000), tmp_path, eval_episodes=50, num_envs=4)
    assert float(rows(tmp_path, "evaluator")[-1]["is_success"]) > 0.7
