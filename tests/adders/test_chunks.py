"""Writing in chunks changes when items arrive, and nothing else."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from helpers import client_of, queue

from acmekit.adders import EpisodeAdder, NStepAdder, SequenceAdder
from acmekit.types import BatchStep

ADDERS = [
    lambda client: NStepAdder(client, 1, max_abs_reward=1),
    lambda client: NStepAdder(client, 4),
    lambda client: SequenceAdder(client, 5),
    lambda client: SequenceAdder(client, 7, 2, lead=2),
    lambda client: EpisodeAdder(client, 700),
]


def play(adder, size, steps, seed, width=1):
    """Gives random steps, with abandoned episodes and idle environments, in arrays that are used again."""
    random = np.random.default_rng(seed)
    observation, running = random.random((size, width)), np.ones(size, bool)
    adder.add_first_batch({"x": observation}, running)
    for _ in range(steps):
        valid = running & (random.random(size) < 0.9)
        last = valid & (random.random(size) < 0.1)
        observation[:] = random.random((size, width))
        step = BatchStep({"x": observation}, random.normal(size=size), random.random(size), last, valid)
        adder.add_batch(random.integers(9, size=size), step, {"core_state": random.random((size, 2))})
        running = running & ~last
        first = random.random(size) < np.where(running, 0.03, 0.7)
        if first.any():
            observation[:] = random.random((size, width))
            adder.add_first_batch({"x": observation}, first)
            running = running | first
        if random.random() < 0.002:
            adder.write_held()
    adder.reset()


def written(make, in_chunks, game):
    """The batches that an adder gives to its client."""
    batches = []
    with client_of([queue()], "memory") as client:
        client.add_batch = lambda table, items, priorities: batches.append(items)
        adder = make(client)
        if in_chunks:
            adder.write_in_chunks()
        game(adder)
    return batches


def joined(batches):
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *batches)


@hypothesis.settings(max_examples=20)
@hypothesis.given(st.sampled_from(ADDERS), st.integers(1, 3), st.integers(0, 999), st.sampled_from([1, 4_000]))
def test_chunks_hold_the_same_items_in_the_same_order(make, size, seed, width):
    hypothesis.assume(width == 1 or make is not ADDERS[-1])
    game = functools.partial(play, size=size, steps=600 if width == 1 else 150, seed=seed, width=width)
    singly, together = written(make, False, game), written(make, True, game)
    assert len(together) < len(singly)
    jax.tree.map(np.testing.assert_array_equal, joined(together), joined(singly))


@pytest.mark.parametrize("make", ADDERS)
@pytest.mark.parametrize("size", [1, 3])
def test_no_more_items_are_held_than_the_adder_says(make, size):
    """Otherwise an on-policy agent would act on with old weights, when its update was due."""
    random, counts = np.random.default_rng(size), []
    with client_of([queue()], "memory") as client:
        adder, ones, every = make(client), np.ones(size), np.ones(size, bool)
        adder.write_in_chunks()
        adder.add_first_batch(ones, every)
        for _ in range(400):
            last = random.random(size) < 0.08
            adder.add_batch(ones, BatchStep(ones, ones, ones, last, every))
            adder.add_first_batch(ones, last)
            if random.random() < 0.3:
                said, before = adder.held_items, client.written["priority_table"]
                adder.write_held()
                counts.append((client.written["priority_table"] - before, said))
    assert all(written <= said for written, said in counts) and any(0 < written == said for written, said in counts)


def add_a_step(adder):
    adder.add_first_batch(np.zeros(2), np.ones(2, bool))
    adder.add_batch(np.zeros(2), BatchStep(*[np.ones(2)] * 3, np.zeros(2, bool), np.ones(2, bool)))


@pytest.mark.parametrize(("in_chunks", "held"), [(True, 2), (False, 0)])
def test_an_adder_holds_items_back_unless_its_class_says_otherwise(in_chunks, held):
    class Own(NStepAdder):
        writes_in_chunks = in_chunks

        def write(self, items):
            super().write(items)

    with client_of([queue()], "memory") as client:
        adder = Own(client)
        adder.write_in_chunks()
        add_a_step(adder)
        assert (adder.held_items, client.written["priority_table"]) == (held, 2 - held)


def test_held_items_go_to_the_table_of_their_own_step():
    with client_of([queue("first"), queue("second")], "memory") as client:
        adder = NStepAdder(client, table="first")
        adder.write_in_chunks()
        add_a_step(adder)
        adder.table = "second"
        adder.reset()
        assert (client.written["first"], client.written["second"]) == (2, 0)


@pytest.mark.parametrize("n_step", [1, 2])
def test_a_first_value_that_is_an_integer_does_not_round_the_later_ones(n_step):
    def bonuses(adder):
        adder.add_first_batch(np.zeros(1), np.ones(1, bool))
        for bonus in (0, 0.5, 0.75):
            step = BatchStep(np.zeros(1), np.array([bonus]), np.ones(1), np.zeros(1, bool), np.ones(1, bool))
            adder.add_batch(np.zeros(1), step, {"bonus": np.array([bonus])})
        adder.reset()

    items = joined(written(lambda client: NStepAdder(client, n_step, 0.0), False, bonuses))
    assert items.extras["bonus"].tolist() == items.reward.tolist() == [0, 0.5, 0.75]
