"""The task's own numbers beneath Gymnasium's normalisers."""

import contextlib
import dataclasses

import jax
import numpy as np
import pytest
from awkward import Lamps
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from helpers import forks, tiny, train

from acmekit import Experiment, UsageError
from acmekit.actors import EnvironmentLoop
from acmekit.builders import BCBuilder
from acmekit.envs import make_batch
from acmekit.envs.task_values import TaskValues, normalising_function
from acmekit.training.environments import probe_spaces
from acmekit.types import row

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


class Clock(Lamps):
    """Shows 100 plus the time, and pays 20 in each of its five steps."""

    def look(self):
        return np.full(4, 100 + self.time, np.float32)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 20.0, *rest


class Idle:
    def __init__(self, size):
        self.select_action_batch = lambda observation: np.zeros(size, np.int32)
        self.update = self.observe_batch = self.observe_first_batch = lambda *arguments: None


def scaled():
    return wrappers.NormalizeReward(Clock())


def normalised_and_clipped():
    task = wrappers.NormalizeObservation(Clock())
    task = wrappers.TransformObservation(task, lambda seen: np.clip(seen, -1, 1), task.observation_space)
    return wrappers.ClipReward(wrappers.NormalizeReward(task), -1, 1)


def normalised_vector():
    return wrappers.vector.NormalizeReward(wrappers.vector.NormalizeObservation(SyncVectorEnv([Clock] * 2)))


@pytest.mark.parametrize(
    "factory",
    [
        scaled,
        normalised_and_clipped,
        lambda: wrappers.RecordEpisodeStatistics(scaled()),
        lambda: wrappers.NormalizeReward(wrappers.ClipReward(wrappers.RecordEpisodeStatistics(Clock()), 0, 1)),
        lambda: SyncVectorEnv([scaled] * 2, autoreset_mode="SameStep"),
        lambda: wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([scaled] * 2, autoreset_mode="NextStep")),
        normalised_vector,
        pytest.param(lambda: AsyncVectorEnv([scaled] * 2, context="fork"), marks=forks),
    ],
)
def test_returns_are_the_tasks_own(factory):
    with contextlib.closing(make_batch(factory, [0, 1])) as batch:
        loop = EnvironmentLoop(batch, Idle(2))
        ended = [episode for _ in range(14) for episode in loop.step()[1].values()]
        assert [episode["episode_return"] for episode in ended] == [100] * 4
        assert loop.episode(1, batch.running_info(1))["episode_return"] == 20 * loop.lengths[1] > 0


NORMALISED = [
    normalised_and_clipped,
    normalised_vector,
    lambda: SyncVectorEnv([normalised_and_clipped], autoreset_mode="SameStep"),
]


@pytest.mark.parametrize("factory", [Clock, *NORMALISED])
def test_observations_and_rewards_are_read_beneath_the_normalisers(factory):
    batch = make_batch(factory, [0])
    own = TaskValues(batch.originals[0], batch.spaces)
    assert own.spaces == make_batch(Clock, [0]).spaces
    assert own.first(row(batch.reset(), 0))[0] == 100
    for time in range(1, 6):
        step, _, _ = batch.step(np.zeros(batch.size, np.int32))
        observation, reward = own.step(row(step.observation, 0), step.reward[0])
        assert (observation[0], reward) == (100 + time, 20)


@pytest.mark.parametrize("factory", NORMALISED)
def test_the_normalising_function_gives_what_the_wrappers_give(factory):
    batch = make_batch(factory, [0])
    statistics = [{"name": "obs_rms", "mean": [99, 101, 90, 110], "var": [4] * 4, "count": 9}]
    batch.normalisers.restore(statistics)
    batch.normalisers.freeze()
    normalise = jax.jit(normalising_function(batch.originals[0], statistics))
    np.testing.assert_allclose(normalise(np.full(4, 100, np.float32)), batch.reset()[0], rtol=1e-6)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda task: wrappers.FrameStackObservation(task, 2),
        lambda task: wrappers.TransformObservation(task, lambda seen: seen + np.random.rand(), None),
    ],
)
def test_a_wrapper_that_no_function_can_stand_for_is_refused(wrap):
    batch = make_batch(lambda: wrap(wrappers.NormalizeObservation(Clock())), [0])
    with pytest.raises(UsageError, match="cannot be exported"):
        normalising_function(batch.originals[0], batch.normalisers.statistics())


@pytest.mark.parametrize(
    ("experiment", "words"),
    [
        (dataclasses.replace(tiny(normalised_and_clipped), eval_environment_factory=Clock), "Wrap both"),
        (dataclasses.replace(tiny(Clock), eval_environment_factory=normalised_and_clipped), "Wrap both"),
        (Experiment(BCBuilder(), normalised_and_clipped, updates=1), "data set"),
        (tiny(scaled, dataset="demonstrations-v0"), "data set"),
        pytest.param(
            tiny(lambda: AsyncVectorEnv([normalised_and_clipped], context="fork")),
            "around the vector",
            marks=forks,
        ),
    ],
)
def test_statistics_that_cannot_reach_what_needs_them_are_refused(experiment, words, tmp_path):
    with pytest.raises(UsageError, match=words):
        probe_spaces(experiment)
    with pytest.raises(UsageError, match=words):
        train(experiment, tmp_path / "run")
    assert not (tmp_path / "run").exists()
