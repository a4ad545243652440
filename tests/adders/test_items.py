"""The kinds of item: their traced form gives the host's items, and each answers the same questions."""

from typing import Any, NamedTuple

import jax
import numpy as np
import pytest
from acme.types import Transition
from helpers import client_of, drain, queue

from acmekit import items, specs
from acmekit.adders import NStepAdder, SequenceAdder, UnrollAdder
from acmekit.types import BatchStep, Sequence, Unroll

EPISODE_STEPS = 5


def stored_episode():
    """An episode that terminates, as `items.Steps`. Its last row holds the final observation, beside rubbish."""
    random, rows = np.random.default_rng(0), EPISODE_STEPS + 1
    return items.Steps(
        observation={"x": random.random((rows, 2), np.float32)},
        action=np.arange(1, rows + 1, dtype=np.int32),
        reward=np.float32(random.normal(0, 2, rows)),
        discount=np.float32([1, 0.5, 1, 1, 0, 7]),
        extras={"core_state": random.random((rows, 3), np.float32), "logit": random.random(rows, np.float32)},
    )


def from_the_host(make_adder):
    """The adder's kind of item, and what it writes for that episode."""
    steps = stored_episode()

    def at(row):
        return jax.tree.map(lambda leaf: leaf[row : row + 1], steps)

    with client_of([queue()], "memory") as client:
        adder, yes = make_adder(client), np.array([True])
        adder.add_first_batch(at(0).observation, yes)
        for time in range(EPISODE_STEPS):
            _, action, reward, discount, extras = at(time)
            adder.add_batch(action, BatchStep(at(time + 1).observation, reward, discount, discount == 0, yes), extras)
        return adder.item_kind, drain(client)


def assert_same(traced, written):
    for ours, theirs in zip(jax.tree.leaves(traced), jax.tree.leaves(written), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)


@pytest.mark.parametrize("n_step", [1, 3])
def test_transitions_under_jit_are_the_adders(n_step):
    kind, written = from_the_host(lambda client: NStepAdder(client, n_step, 0.9, max_abs_reward=1))
    first = np.arange(EPISODE_STEPS)
    rows = np.minimum(first[:, None] + np.arange(kind.span), EPISODE_STEPS)
    windows = items.Windows(rows, start=0 * first, stop=np.minimum(n_step, EPISODE_STEPS - first))
    assert_same(jax.jit(kind.make)(stored_episode(), windows), written)


def test_sequences_under_jit_are_the_adders():
    kind, written = from_the_host(lambda client: SequenceAdder(client, 5, period=3, lead=1))
    assert jax.jit(kind.steps_missing)(np.arange(1, 7)).tolist() == [2, 1, 0, 2, 1, 0]
    rows = np.array([[5, 0, 1, 2, 3], [2, 3, 4, 5, 0]])
    windows = items.Windows(rows, start=np.array([1, 0]), stop=np.array([4, 3]))
    assert_same(jax.jit(kind.make)(stored_episode(), windows), written)


def test_unrolls_under_jit_are_the_adders():
    kind, written = from_the_host(lambda client: UnrollAdder(client, EPISODE_STEPS))
    observation, action, reward, discount, extras = jax.tree.map(lambda leaf: leaf[:-1, None], stored_episode())
    following = jax.tree.map(lambda leaf: leaf[1:, None], stored_episode().observation)
    steps = Unroll(observation, action, reward, discount, following, discount == 0, action > 0, extras)
    assert_same(jax.jit(kind.make)(steps), written)


@pytest.mark.parametrize(
    "make_adder", [NStepAdder, lambda client: SequenceAdder(client, 8, lead=1), lambda client: UnrollAdder(client, 5)]
)
def test_every_kind_tells_its_real_steps_their_rewards_and_their_next_observations(make_adder):
    _, written = from_the_host(make_adder)
    steps, is_real = stored_episode(), np.asarray(items.real_steps(written))
    np.testing.assert_array_equal(written.reward[is_real], steps.reward[:-1])
    np.testing.assert_array_equal(items.next_observations(written)["x"][is_real], steps.observation["x"][1:])


def test_only_agents_that_acted_have_real_steps_and_only_absent_ones_lack_observations():
    presence = np.int8([[specs.ACTING, specs.LEAVING, specs.ABSENT]])
    observation = {"agents": {"a": np.zeros((1, 1, 4)), "b": np.zeros((1, 2, 4))}, "presence": presence}
    team = Transition(observation, (), np.zeros((1, 3)), np.ones((1, 3)), observation)
    assert items.real_steps(team).tolist() == [[True, False, False]]
    assert items.real_observations(team, "agents/b").tolist() == [[True, False]]


def test_an_item_type_of_ones_own_is_read_by_its_field_names():
    class Own(NamedTuple):
        mask: Any
        observation: Any
        reward: Any
        discount: Any

    own = Own(np.array([[True, False, False]]), *np.ones((3, 1, 3)))
    built_in = Sequence(own.observation, (), own.reward, own.discount, own.mask)
    assert items.has_rewards(own) and not items.has_rewards(own._asdict())
    for each in (own, built_in):
        assert items.real_steps(each).tolist() == [[True, False, False]]
        assert items.real_observations(each).tolist() == [[True, True, False]]
