import dm_env
import numpy as np
import pytest
from helpers import client_of, drain, queue

from acmekit import UsageError
from acmekit.adders import UnrollAdder


def test_unrolls_run_on_across_episodes_and_keep_each_final_observation():
    with client_of([queue()], "memory") as client:
        adder, seen = UnrollAdder(client, 3), np.zeros(1, np.float32)

        def observe(value):
            seen[:] = value  # One buffer for all, as some environments have.
            return seen

        adder.add_first(dm_env.restart(observe(0)))
        adder.add(1, dm_env.termination(1.0, observe(1)))
        adder.add_first(dm_env.restart(observe(10)))
        adder.add(2, dm_env.truncation(2.0, observe(11)))
        adder.add_first(dm_env.restart(observe(20)))
        adder.add(3, dm_env.transition(3.0, observe(21)))
        adder.add(4, dm_env.transition(4.0, observe(22)))
        adder.add_first(dm_env.restart(observe(30)))  # This abandons an episode.
        adder.add(5, dm_env.transition(5.0, observe(31)))
        adder.reset()
        unrolls = drain(client)
    assert unrolls.observation[..., 0].tolist() == [[0, 10, 20], [21, 30, 0]]
    assert unrolls.next_observation[..., 0].tolist() == [[1, 11, 21], [22, 31, 0]]
    assert unrolls.action.tolist() == unrolls.reward.tolist() == [[1, 2, 3], [4, 5, 0]]
    assert unrolls.discount.tolist() == [[0, 1, 1], [1, 1, 0]]
    assert unrolls.last.tolist() == [[True, True, False], [True, True, False]]
    assert unrolls.mask.tolist() == [[True, True, True], [True, True, False]]


def test_a_step_before_any_start_is_refused():
    with client_of([queue()], "memory") as client, pytest.raises(UsageError, match="add_first"):
        UnrollAdder(client, 3).add(0, dm_env.transition(0.0, np.zeros(1)))
