import dm_env
import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
from helpers import client_of, drain, queue, spec_of

from acmekit import UsageError
from acmekit.adders import NStepAdder
from acmekit.testing import Reach
from acmekit.types import BatchStep

GAMMA = 0.9


class Recording(NStepAdder):
    def write(self, items):
        self.items += zip(*(np.asarray(leaf).tolist() for leaf in items[:5]), strict=True)


def reference(episode, n):
    """The definition, for a list of (observation, action, reward, discount, next observation)."""
    for start in range(len(episode)):
        window = episode[start : start + n]
        total, weight = 0.0, 1.0
        for index, (_, _, reward, discount, _) in enumerate(window):
            total += weight * GAMMA**index * reward
            weight *= discount
        yield window[0][0], window[0][1], total, weight * GAMMA ** (len(window) - 1), window[-1][4]


@pytest.fixture(scope="module")
def client():
    with client_of([queue()]) as client:
        yield client


@hypothesis.settings(max_examples=150)
@hypothesis.given(st.integers(1, 5), st.integers(1, 4), st.integers(1, 20), st.integers(0, 999))
def test_a_batch_gives_the_transitions_of_a_plain_reference(client, n, size, steps, seed):
    random, adder = np.random.default_rng(seed), Recording(client, n, GAMMA)
    adder.items, episodes, expected = [], [[] for _ in range(size)], []
    observation, running = random.random(size), np.ones(size, bool)
    adder.add_first_batch(observation, running.copy())
    for _ in range(steps):
        action, reward, following = random.integers(9, size=size), random.normal(size=size), random.random(size)
        last = (random.random(size) < 0.3) & running
        discount = np.where(last, random.integers(2, size=size), random.choice([1.0, 0.5], size))
        adder.add_batch(action, BatchStep(following, reward, discount, last, running))
        for i in np.flatnonzero(running):
            episodes[i].append((observation[i], action[i], reward[i], discount[i], following[i]))
            if last[i]:
                expected += reference(episodes[i], n)
                episodes[i] = []
        # An environment restarts at once or, as some vector environments do, spends steps on it.
        first = (last | ~running) & (random.random(size) < 0.6)
        observation, running = np.where(first, random.random(size), following), (running & ~last) | first
        adder.add_first_batch(observation, first)
    adder.reset()
    expected += [item for episode in episodes for item in reference(episode, n)]
    np.testing.assert_allclose(sorted(adder.items), sorted(expected), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("ending", "discounts"), [(dm_env.truncation, [GAMMA, 1]), (dm_env.termination, [0, 0])])
def test_truncation_bootstraps_and_termination_does_not_in_an_episode_shorter_than_n(ending, discounts):
    with client_of([queue(signature=NStepAdder.signature(spec_of(Reach())))]) as client:
        adder, reused = NStepAdder(client, 5, GAMMA), np.zeros(1, np.float32)
        adder.add_first(dm_env.restart(reused))
        reused[0] = 1
        adder.add(np.float32([2.0]), dm_env.transition(1.0, reused))
        reused[0] = 2
        adder.add(np.float32([3.0]), ending(10.0, reused))
        items = drain(client)
    assert items.observation.tolist() == [[0], [1]]
    assert items.next_observation.tolist() == [[2], [2]]
    np.testing.assert_allclose(items.reward, [1 + GAMMA * 10, 10])
    np.testing.assert_allclose(items.discount, discounts)


def test_rewards_are_clipped_before_they_are_summed(client):
    adder = Recording(client, 2, 1.0, max_abs_reward=1)
    adder.items = []
    adder.add_first(dm_env.restart(0.0))
    adder.add(0, dm_env.transition(5.0, 1.0))
    adder.add(0, dm_env.termination(7.0, 2.0))
    assert [item[2] for item in adder.items] == [2, 1]


def test_an_extra_that_the_signature_lacks_is_named():
    with client_of([queue(signature=NStepAdder.signature(spec_of(Reach())))]) as client:
        adder = NStepAdder(client)
        adder.add_first(dm_env.restart(np.float32([0.0])))
        with pytest.raises(UsageError, match="extras/log_prob is written but not declared"):
            adder.add(np.float32([2.0]), dm_env.transition(1.0, np.float32([0.0])), {"log_prob": 0.5})


def test_a_step_before_the_first_is_refused(client):
    with pytest.raises(UsageError, match="add_first"):
        NStepAdder(client).add(0, dm_env.transition(0.0, 0.0))


@pytest.mark.parametrize("reward", [[1, 2], [1, 2, 3], [[1, 2], [3, 4]]])
def test_each_element_of_a_vector_reward_is_summed_under_the_one_discount(reward):
    with client_of([queue()], "memory") as client:
        adder = NStepAdder(client, 2, 0.5)
        adder.add_first(dm_env.restart(0.0))
        adder.add(0, dm_env.transition(reward, 1.0))
        adder.add(0, dm_env.termination(reward, 2.0))
        items = drain(client)
    np.testing.assert_array_equal(items.reward, [1.5 * np.array(reward), reward])
    assert items.discount.tolist() == [0, 0]
