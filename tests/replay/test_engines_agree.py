"""Buffers and declarations against those on real Reverb, and the memory engine's selectors in hard cases."""

import contextlib
import tempfile

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
from helpers import ENGINES, needs_reverb
from tables import LIMITERS, ORDERED, SPEC, draw, insert, table

from acmekit import AcmekitError, replay
from acmekit.replay import ReplayBuffer, declarations, recipes
from acmekit.replay.spec.samples import concatenate

ANY_PRIORITY = st.sampled_from([0.01, 7.0, 0.0, -2.0, 1.0, np.inf])
BUFFER_OPERATIONS = st.lists(
    st.one_of(
        st.tuples(st.just("add"), st.integers(1, 5), st.none() | ANY_PRIORITY),
        st.tuples(st.just("add"), st.integers(1, 5), st.none()),
        st.tuples(st.just("sample"), st.integers(1, 3), st.none() | ANY_PRIORITY),
        st.tuples(st.just("sample"), st.just(1), ANY_PRIORITY),
        st.tuples(st.sampled_from(["add too wide", "clear", "save and load"]), st.just(1), st.none()),
    ),
    min_size=10,
    max_size=20,
)


def apply_to_buffer(buffer, kind, count, priority, ids):
    """What one operation returns. A sample's items are then given the priority, if there is one."""
    if kind.startswith("add"):
        new_ids = np.array([next(ids) for _ in range(count)])
        buffer.add_batch({10: new_ids, 9: new_ids + (1000 if kind == "add too wide" else 0)}, priority)
    elif kind == "clear":
        buffer.clear()
    elif kind == "sample" and (sample := buffer.sample(count)):
        if priority is not None:
            buffer.update_priorities(sample.info.key, priority)
        return [leaf.tolist() for leaf in (sample.data[10], sample.data[9], *sample.info[1:])]


def buffer_history(engine, declared, operations):
    """What each operation returns or how it is refused, and the counts after it."""
    seen, ids = [], iter(range(128))
    with contextlib.ExitStack() as stack:
        buffer = stack.enter_context(ReplayBuffer(tables=[declared], engine=engine, timeout=0.05))
        for operation in operations:
            if operation[0] == "save and load":
                with tempfile.TemporaryDirectory() as folder:
                    buffer.save(folder)
                    buffer = stack.enter_context(ReplayBuffer.load(folder, timeout=0.05))
            try:
                seen.append(apply_to_buffer(buffer, *operation, ids))
            except AcmekitError as error:
                seen.append((type(error), str(error)[:35]))  # After that, it may name the engine.
            seen.append((buffer.info().counts(), dict(buffer.client.max_priorities)))
    return seen


@needs_reverb
@hypothesis.settings(max_examples=15)
@hypothesis.given(st.sampled_from(ORDERED), st.sampled_from(ORDERED), LIMITERS, st.integers(0, 2), BUFFER_OPERATIONS)
def test_buffers_give_the_same_items_and_refusals_through_clearing_and_saving(
    sampler, remover, limiter, times, operations
):
    signature = replay.signature({10: np.int64(0), 9: np.int8(0)})
    declared = table(sampler, remover, 6, limiter, times)
    histories = [buffer_history(engine, declared.replace(signature=signature), operations) for engine in ENGINES]
    assert histories[0] == histories[1]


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


@needs_reverb
@hypothesis.given(st.sampled_from([*ORDERED, "Uniform", "Prioritized"]), LIMITERS, st.integers(-1, 2))
def test_a_plain_declaration_means_what_reverbs_does(sampler, limiter, times):
    ours, theirs = (table(sampler, "Lifo", 9, limiter, times, module) for module in (declarations, replay))
    assert replay.describe(ours) == replay.describe(theirs) == replay.describe(recipes.copy_of(theirs.info))
