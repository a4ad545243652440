"""A declared table behaves alike, whether it is Reverb's or the stand-in, and whichever engine runs it."""

import json
import pickle

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import tables
from acme import specs
from acme.types import Transition
from helpers import ENGINES, client_of, needs_reverb

from acmekit import UsageError, replay
from acmekit.replay import declarations, recipes

pytestmark = pytest.mark.stack

MODULES = [pytest.param(declarations, id="stand-in"), pytest.param(replay, id="reverb", marks=needs_reverb)]


def table(module, **changes):
    limiter = module.rate_limiters.SampleToInsertRatio(2, 3, (2, 10))
    arguments = {"name": "t", "sampler": module.selectors.Prioritized(0.5), "remover": module.selectors.MinHeap()}
    return module.Table(**arguments | {"max_size": 9, "rate_limiter": limiter} | changes)


@pytest.mark.parametrize("module", MODULES)
def test_replace_changes_what_it_is_given_and_info_has_reverbs_fields(module):
    original = table(module, max_times_sampled=4)
    info = original.replace(name="copy", max_size=20).info
    assert (info.name, info.max_size, info.max_times_sampled, info.current_size) == ("copy", 20, 4, 0)
    assert info.sampler_options.prioritized.priority_exponent == 0.5 and not info.sampler_options.is_deterministic
    assert info.remover_options.WhichOneof("distribution") == "heap" and info.remover_options.heap.min_heap
    limiter = info.rate_limiter_info
    assert (limiter.samples_per_insert, limiter.min_size_to_sample, limiter.min_diff, limiter.max_diff) == (2, 3, 2, 10)
    assert original.replace(sampler=module.selectors.Fifo()).info.sampler_options.fifo
    assert original.replace(rate_limiter=module.rate_limiters.MinSize(7)).info.rate_limiter_info.min_size_to_sample == 7
    lifted = module.rate_limiters.RateLimiter(samples_per_insert=2, min_size_to_sample=3, min_diff=2, max_diff=1e9)
    assert original.replace(rate_limiter=lifted).info.rate_limiter_info.max_diff == 1e9


@pytest.mark.parametrize(("module", "engine"), [(declarations, "memory"), *((replay, engine) for engine in ENGINES)])
def test_a_running_table_knows_its_counts_and_what_its_limiter_allows(module, engine):
    declared = table(module)
    with client_of([declared], engine) as client:
        assert not declared.can_sample(1)
        client.add_batch("t", np.arange(4))
        client.flush()
        client.discard("t", 1)
        # The diff is 4 × 2 − 1 = 7. It may fall by 5 to 2, and rise by one insert to 9.
        assert [declared.can_sample(count) for count in (5, 6)] == [True, False]
        assert [declared.can_insert(count) for count in (1, 2)] == [True, False]
        limiter = declared.info.rate_limiter_info
        assert (declared.info.current_size, limiter.insert_stats.completed, limiter.sample_stats.completed) == (4, 4, 1)


REFUSED = {
    "a float as the size": lambda module: table(module, max_size=1e3),
    "a size beyond 32 bits": lambda module: table(module, max_size=2**31),
    "a float as max_times_sampled": lambda module: table(module, max_times_sampled=1.0),
    "a number as the name": lambda module: table(module, name=1),
    "a selector's class": lambda module: table(module, sampler=module.selectors.Fifo),
    "specs as the signature": lambda module: table(module, signature={"x": specs.Array((), np.float32)}),
    "arrays as the signature": lambda module: table(module, signature=[np.zeros(2)]),
    "a float as the minimum size": lambda module: module.rate_limiters.MinSize(1e3),
    "a float in a plain limiter": lambda module: table(
        module, rate_limiter=module.rate_limiters.RateLimiter(1, 1.5, 0, 9)
    ),
    "a NumPy scalar as the buffer": lambda module: module.rate_limiters.SampleToInsertRatio(1, 1, np.float32(5)),
    "too narrow a buffer": lambda module: module.rate_limiters.SampleToInsertRatio(4, 1, 3),
}


@pytest.mark.parametrize("module", MODULES)
@pytest.mark.parametrize("mistake", REFUSED)
def test_the_stand_in_refuses_what_reverb_refuses(module, mistake):
    with pytest.raises((TypeError, ValueError)):
        REFUSED[mistake](module)


def test_the_stand_in_refuses_a_shared_limiter_for_which_reverb_would_abort():
    limiter = declarations.rate_limiters.MinSize(1)
    with pytest.raises(ValueError, match="Make one for each"):
        [table(declarations, name=name, rate_limiter=limiter) for name in "ab"]


@needs_reverb
@hypothesis.given(st.sampled_from([*tables.ORDERED, "Uniform", "Prioritized"]), tables.LIMITERS, st.integers(-1, 2))
def test_the_stand_in_means_what_reverbs_table_does(sampler, limiter, times):
    ours, theirs = (tables.table(sampler, "Lifo", 9, limiter, times, module) for module in (declarations, replay))
    assert replay.describe(ours) == replay.describe(theirs) == replay.describe(recipes.copy_of(theirs.info))


def test_a_tables_record_is_plain_data_that_survives_json_and_pickling():
    item = Transition(
        {7: np.zeros(2, np.uint8)}, np.int32(0), 0.0, 0.0, replay.FieldSpec((None, np.int64(3)), np.dtype(bool))
    )
    info = replay.describe(recipes.prioritized("t", 9, item, min_size=2, exponent=0.5))
    assert info.signature.observation == {7: replay.FieldSpec((2,), np.dtype(np.uint8))}
    assert info.columns["next_observation"] == ((None, 3), np.dtype(bool))
    for copy in (replay.TableInfo.from_json(json.loads(json.dumps(info.to_json()))), pickle.loads(pickle.dumps(info))):
        assert copy == info and isinstance(copy.signature, Transition)
        assert (copy.sampler, copy.sampler.kind, copy.sampler.exponent) == ("Prioritized(0.5)", "Prioritized", 0.5)


def test_a_copy_has_the_changes_and_otherwise_the_same_settings():
    original = recipes.prioritized("t", 9, {"x": 0}, min_size=2)
    copy = replay.describe(recipes.copy_of(original, name="u", sampler="Lifo", signature={"y": 0.0}))
    assert copy.settings() == replay.describe(original).settings() | {"sampler": "Lifo"}
    assert (copy.name, list(copy.columns)) == ("u", ["y"])


def test_tables_that_cannot_work_are_refused_and_huge_ones_warned_of(caplog):
    with pytest.raises(UsageError, match="could never start"):
        replay.check_tables([replay.describe(recipes.uniform("t", 5, min_size=6))])
    replay.check_tables([replay.describe(recipes.uniform("t", 2 * 10**9, np.zeros(100_000)))])
    assert "GiB" in caplog.text
