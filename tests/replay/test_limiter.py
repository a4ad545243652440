"""The limiter's closed forms, against trying one item at a time. test_contract.py checks its rules on Reverb."""

import hypothesis
import hypothesis.strategies as st

from acmekit.replay.spec.limiter import RateLimiter


@st.composite
def tables(draw):
    """A valid ratio limiter, with a size, inserts and samples that a table could have reached under it."""
    ratio, min_size = draw(st.sampled_from([0.25, 1.0, 2.5, 8.0])), draw(st.integers(1, 5))
    buffer = max(1.0, ratio) + draw(st.integers(0, 6))
    limiter = RateLimiter(ratio, min_size, ratio * min_size - buffer, ratio * min_size + buffer)
    inserts = samples = 0
    for wants_insert in draw(st.lists(st.booleans(), max_size=60)):
        if wants_insert and limiter.can_insert(1, inserts, inserts, samples):
            inserts += 1
        elif limiter.can_sample(inserts, inserts, samples):
            samples += 1
    return limiter, inserts, samples


@hypothesis.given(tables())
def test_a_table_can_always_insert_or_sample(table):
    limiter, inserts, samples = table
    assert limiter.can_insert(1, inserts, inserts, samples) or limiter.can_sample(inserts, inserts, samples)


@hypothesis.given(tables(), st.integers(0, 40))
def test_the_inserts_allowed_are_those_that_go_in_one_at_a_time(table, wanted):
    limiter, inserts, samples = table
    count = 0
    while count < wanted and limiter.can_insert(1, inserts + count, inserts + count, samples):
        count += 1
    assert limiter.inserts_allowed(wanted, inserts, inserts, samples) == count


@hypothesis.given(tables(), st.booleans())
def test_the_samples_allowed_are_those_that_come_out_one_at_a_time(table, draws_remove):
    limiter, inserts, samples = table
    count = 0
    while limiter.can_sample(inserts - count * draws_remove, inserts, samples + count):
        count += 1
    assert limiter.samples_allowed(inserts, inserts, samples, draws_remove) == count


def test_the_samples_to_admit_an_item_are_the_fewest_that_do():
    limiter = RateLimiter(samples_per_insert=4, min_size_to_sample=2, min_diff=2, max_diff=14)
    # Three inserts make a diff of 12. A fourth would make 16, which is two too many.
    assert limiter.samples_to_admit(1, inserts=3, samples=0) == 2
    assert not limiter.can_insert(1, size=3, inserts=3, samples=1)
    assert limiter.can_insert(1, size=3, inserts=3, samples=2)
    assert limiter.samples_to_admit(100, inserts=3, samples=0) == 10


def test_a_minimum_size_alone_limits_nothing_once_it_is_reached():
    limiter = RateLimiter(samples_per_insert=1, min_size_to_sample=3)
    assert (limiter.has_ratio, str(limiter)) == (False, "MinSize(3)")
    assert limiter.samples_allowed(size=2, inserts=2, samples=0) == 0
    assert limiter.samples_allowed(size=3, inserts=3, samples=10**9) > 10**9
    assert limiter.inserts_allowed(10**6, size=3, inserts=3, samples=0) == 10**6
