"""The memory engine's samplers and removers in hard cases."""

import numpy as np
import pytest
from tables import ORDERED, SPEC, draw, insert, table

from acmekit import replay
from acmekit.replay import recipes
from acmekit.replay.spec.samples import concatenate


@pytest.mark.parametrize("exponent", [0, 0.7])
@pytest.mark.parametrize("spike", [1, 1e9])
@pytest.mark.parametrize("batch_size", [8, 8000])
def test_frequencies_are_right_after_deletions_and_a_passing_spike(exponent, spike, batch_size):
    priorities = np.tile([1, 0, 4, 0.25, 2.0], 4)
    client = replay.MemoryClient([recipes.prioritized("t", 100, SPEC, 1, exponent)])
    insert(client, np.ones(len(priorities)))
    sample = draw(client, 1000)
    keys = sample.info.key[np.unique(sample.data["id"], return_index=True)[1]]
    client.update_priorities("t", keys, spike)
    client.update_priorities("t", keys, priorities)
    client.mutate_priorities("t", deletes=keys[:7])
    weights = priorities**exponent * (priorities > 0) * (np.arange(len(keys)) >= 7)
    chances = weights / weights.sum()

    sample = concatenate([draw(client, batch_size) for _ in range(8000 // batch_size)])
    assert sample.info.probability == pytest.approx(chances[sample.data["id"]])
    counts = np.bincount(sample.data["id"], minlength=len(keys))
    assert (abs(counts - 8000 * chances) <= 4 * np.sqrt(8000 * chances)).all()


def test_items_that_leave_at_their_first_draw_are_equally_likely_in_each_place_of_a_batch():
    client, counts = replay.MemoryClient([table("Uniform", size=4, times=1)]), np.zeros((3, 4))
    for _ in range(600):
        insert(client, np.ones(4))
        counts[np.arange(3), draw(client, 3).data["id"] % 4] += 1
    assert counts / 600 == pytest.approx(0.25, abs=0.07)


@pytest.mark.parametrize("remover", ["Uniform", "Prioritized", *ORDERED])
def test_a_table_stays_whole_through_many_wraps(remover):
    random, client = np.random.default_rng(0), replay.MemoryClient([table("MaxHeap", remover, 700, times=1)])
    priorities = random.random(9000)
    for part in np.split(priorities, [1, 3000, 3010, 5000]):
        insert(client, part)
    ids = draw(client, 700).data["id"]
    kept = {"Fifo": np.arange(8300, 9000), "Lifo": np.arange(700), "MinHeap": priorities.argsort()[-700:]}
    assert len(set(ids)) == 700 and set(ids) == set(kept.get(remover, ids)) and (np.diff(priorities[ids]) < 0).all()
