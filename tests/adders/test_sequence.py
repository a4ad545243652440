import dm_env
import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
from helpers import client_of, drain, queue, spec_of

from acmekit import RunError, UsageError, specs
from acmekit.adders import EpisodeAdder, SequenceAdder
from acmekit.testing import Reach
from acmekit.types import BatchStep, row


class Recording(SequenceAdder):
    def write(self, items):
        self.items += [row(items, index) for index in range(len(items.mask))]


@pytest.fixture(scope="module")
def client():
    with client_of([queue()]) as client:
        yield client


@hypothesis.settings(max_examples=200)
@hypothesis.given(st.integers(0, 4), st.integers(1, 5), st.integers(1, 5), st.integers(1, 3), st.integers(0, 999))
def test_every_step_is_trained_on_and_no_sequence_crosses_an_episode(client, lead, trace, period, size, seed):
    period, random = min(period, trace), np.random.default_rng(seed)
    adder = Recording(client, lead + trace + 1, period, lead=lead)
    adder.items, taken = [], set()
    # An observation is 100 × its episode's number + its time; all else in a step is derived from it.
    episodes = iter(range(1, 10_000))
    now, valid = np.array([100 * next(episodes) for _ in range(size)]), np.ones(size, bool)
    adder.add_first_batch(now, valid)
    for _ in range(30):
        last = random.random(size) < 0.2
        taken.update(now.tolist())
        step = BatchStep(now + 1, now + 0.5, np.where(last, now % 2, 1.0), last, valid)
        adder.add_batch(-now, step, {"core_state": {"h": 2 * now}, "note": 3 * now})
        now = np.array([100 * next(episodes) if ended else each + 1 for each, ended in zip(now, last, strict=True)])
        adder.add_first_batch(now, last)
    adder.reset()

    trained = set()
    for item in adder.items:
        real = np.flatnonzero(item.mask)
        seen = item.observation[real]
        assert item.observation[real[0] : real[-1] + 2].tolist() == list(range(seen[0], seen[-1] + 2))
        assert (item.action[real] == -seen).all() and (item.reward[real] == seen + 0.5).all()
        assert (item.extras["note"] == 3 * item.observation * item.mask).all()
        assert item.extras["core_state"]["h"] == 2 * seen[0]
        assert np.count_nonzero(item.observation) == len(real) + 1 and not item.reward[~item.mask].any()
        assert real[0] == 0 or seen[0] % 100 == 0
        assert item.mask[lead] and item.observation[lead] % 100 % period == 0
        trained.update(item.observation[lead:][item.mask[lead:]].tolist())
    assert trained == taken
    assert len({item.observation[lead] for item in adder.items}) == len(adder.items)


def test_an_episode_is_one_item_that_keeps_its_final_observation():
    extras = {"core_state": specs.Array((3,), np.float32)}
    with client_of([queue(signature=EpisodeAdder.signature(spec_of(Reach()), extras, 3))]) as client:
        adder = EpisodeAdder(client, 3)
        for length in (1, 3):
            adder.add_first(dm_env.restart(np.float32([0.0])))
            for time in range(1, length + 1):
                make = dm_env.truncation if time == length else dm_env.transition
                adder.add(
                    np.float32([1.0]),
                    make(1.0, np.float32([float(time)])),
                    {"core_state": np.full(3, time, np.float32)},
                )
        items = drain(client)
        assert items.observation[..., 0].tolist() == [[0, 1, 0, 0], [0, 1, 2, 3]]
        assert items.discount.tolist() == items.mask.tolist() == [[1, 0, 0, 0], [1, 1, 1, 0]]
        assert items.extras["core_state"].tolist() == [[1, 1, 1]] * 2

        adder.add_first(dm_env.restart(np.float32([0.0])))
        with pytest.raises(RunError, match=r"longer than the adder's max_length \(3\)"):
            for _ in range(3):
                adder.add(
                    np.float32([1.0]),
                    dm_env.transition(0.0, np.float32([0.0])),
                    {"core_state": np.zeros(3, np.float32)},
                )


@pytest.mark.parametrize(
    ("length", "period", "lead", "field"),
    [(1, 1, 0, "length"), (5, 5, 0, "period"), (5, 0, 0, "period"), (5, 3, 2, "period")],
)
def test_impossible_lengths_and_periods_are_refused(client, length, period, lead, field):
    with pytest.raises(UsageError, match=f"^{field}"):
        SequenceAdder(client, length, period, lead=lead)
