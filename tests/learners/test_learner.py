import itertools

import jax
import numpy as np
import optax
import pytest

from acmekit import RunError, UsageError
from acmekit.learners import Learner, LossOutput, Part
from acmekit.replay import ReplaySample, SampleInfo

KEYS = np.uint64(2**63) + np.arange(8, dtype=np.uint64)


def make(parts, losses, data=None, **options):
    sample = ReplaySample(SampleInfo(KEYS, *np.ones((3, 8))), np.ones(8, np.float32) if data is None else data)
    return Learner(jax.random.PRNGKey(0), parts, losses, itertools.repeat(sample), 2, **options)


def climbing(**options):
    return Part(np.float32(0), optax.sgd(1.0), **options)


def climb(parameters, batch, key):
    """With `climbing`, every part that this trains rises by one in each update."""
    return LossOutput(-sum(parameters.online.values()) * batch.data.mean(), priorities=batch.data)


def test_periods_count_updates_and_each_loss_moves_only_its_parts():
    parts = {"a": climbing(target_period=3, acts=True), "b": climbing(period=2, target_period=4, target_rate=0.25)}
    learner = make(parts, {"a": climb, "b": climb})
    learner.step()
    state = learner.save().parameters
    assert learner.updates == state.updates == 4
    assert state.online == {"a": 4, "b": 2} and state.target == {"a": 3, "b": 0.5}
    assert learner.get_variables(["policy", "b"]) == [{"a": 4}, 2]


def test_statistics_reach_actors_and_held_weights_survive_the_next_step():
    def counting(parameters, batch, key):
        return climb(parameters, batch, key)._replace(statistics={"seen": parameters.statistics["seen"] + 2})

    learner = make({"a": climbing(acts=True), "seen": Part(np.float32(0), acts=True)}, counting)
    learner.step()
    (held,) = learner.get_variables(["policy"])
    learner.step()
    assert held == {"a": 4, "seen": 8}


def test_priorities_keep_their_order_and_their_64_bit_keys():
    calls, data = [], np.arange(8, dtype=np.float32)
    make({"a": climbing()}, climb, data, update_priorities=lambda *pair: calls.append(pair)).step()
    assert [part.tolist() for part in calls[0]] == [KEYS.tolist(), data.tolist()]


def test_a_restored_learner_continues_exactly():
    def noisy(parameters, batch, key):
        return LossOutput((parameters.online["a"] - jax.random.normal(key) - parameters.target["a"]) ** 2)

    first, second = (make({"a": Part(np.float32(1), optax.adam(0.1), target_period=3)}, noisy) for _ in range(2))
    first.step()
    second.restore(first.save())
    first.step()
    second.step()
    jax.tree.map(np.testing.assert_array_equal, first.save(), second.save())
    assert second.updates == 8


def test_a_nan_names_its_update_and_sends_no_priority():
    data, calls = np.float32([1, 1, 1, 1, np.nan, 1, 1, 1]), []
    learner = make({"a": climbing(acts=True)}, climb, data, update_priorities=lambda *pair: calls.append(pair))
    with pytest.raises(RunError, match="learner step 3 the loss is NaN"):
        learner.step()
    assert not calls and learner.get_variables(["policy"]) == [{"a": 0}]


def test_a_part_without_a_loss_is_named():
    with pytest.raises(UsageError, match=r"losses for \['a'\].*\['a', 'b'\]"):
        make({"a": climbing(), "b": climbing()}, {"a": climb})
