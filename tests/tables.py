"""A small table of numbered items, and two items with many types of field, for tests of the engines."""

import time

import hypothesis.strategies as st
import numpy as np
import pytest
from acme.types import Transition
from helpers import needs_reverb

from acmekit import replay
from acmekit.replay import declarations
from acmekit.replay.spec import signatures
from acmekit.replay.spec.samples import concatenate
from acmekit.replay.tables import packed_tables

# What Reverb does depends on its version.
ON_REVERB = [pytest.mark.stack, needs_reverb]
BUFFER_ENGINES = ["memory", pytest.param("reverb", marks=ON_REVERB)]

SPEC = {"id": np.int64(0), "payload": np.zeros(2, np.float32)}
ITEMS = Transition(
    {"image": np.arange(24, dtype=np.uint8).reshape(2, 3, 4), "joints": {10: np.int8([1, 2]), 9: np.int8([3, 4])}},
    np.int32([1, 2]),
    np.float32([0.5, 1]),
    np.array([True, False]),
    (np.float64([3, 4]),),
)
ORDERED = ["Fifo", "Lifo", "MinHeap", "MaxHeap"]
PRIORITIES = st.sampled_from([0.0, 0.5, 1.0, 1.0, 4.0])
LIMITERS = st.one_of(
    st.tuples(st.just("MinSize"), st.integers(1, 4)),
    st.tuples(st.just("Queue"), st.integers(1, 6)),
    st.tuples(st.just("SampleToInsertRatio"), st.sampled_from([0.3, 1, 2.5]), st.integers(1, 4), st.just(3.0)),
)


def on(engines):
    """Runs a test on each of these engines."""
    return pytest.mark.parametrize(
        "engine", [pytest.param(engine, marks=ON_REVERB if engine == "reverb" else ()) for engine in engines]
    )


def table(sampler, remover="Fifo", size=100, limiter=("MinSize", 1), times=0, module=replay):
    def selector(name):
        return module.selectors.Prioritized(0.7) if name == "Prioritized" else getattr(module.selectors, name)()

    signature = signatures.build(SPEC) if module is declarations else replay.signature(SPEC)
    limit = getattr(module.rate_limiters, limiter[0])(*limiter[1:])
    return module.Table("t", selector(sampler), selector(remover), size, limit, times, signature=signature)


def packed(declared):
    return packed_tables([declared])[0]


def insert(client, priorities):
    ids = client.written["t"] + np.arange(len(priorities))
    client.add_batch("t", {"id": ids, "payload": np.float32(ids[:, None] * [1, -1])}, priorities)


def settled(client):
    """The table, once it has let in all that it will."""
    client.push()
    deadline = time.monotonic() + 120
    while True:
        info = client.tables()["t"]
        if info.inserts == client.written["t"] or not info.can_insert():
            return info
        assert time.monotonic() < deadline, info
        time.sleep(0.001)


def draw(client, count):
    parts = []
    while count:
        parts += (new := client.draw("t", count))
        count -= sum(len(part.info.key) for part in new)
    return concatenate(parts)
