"""An agent works when it learns."""

import dataclasses

import jax
import jax.export
import numpy as np
import pytest
from helpers import ENGINES, left_to_3_13, rows, train
from nodes import not_on_3_10
from tiny_tasks import CASES, experiment, share_of_the_gap

import acmekit
from acmekit.replay import has_reverb
from acmekit.testing import check_builder

# Each agent has one case, on Reverb where there is one. These further ones use the memory engine, and are marked slow.
VARIANTS = ["impala box", "maddpg recurrent"]
TWO_ACTORS = {"launcher": "processes", "num_actors": 2, "num_envs": 4}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow, left_to_3_13]) if name in VARIANTS else name for name in CASES]
)
def test_the_agent_learns_a_tiny_task_and_its_loaded_policy_plays_it(name, tmp_path):
    task = CASES[name][2]()
    engine = "memory" if name in VARIANTS else ENGINES[0]
    result = train(experiment(*CASES[name]), tmp_path, num_envs=8, eval_episodes=40, replay=engine)
    assert share_of_the_gap(result.eval_return, task) > 0.75

    policy, returns = acmekit.load_policy(tmp_path), []
    for seed in range(30):
        policy.reset()
        observation, total, is_over = task.reset(seed=seed)[0], 0.0, False
        while not is_over:
            observation, *outcome, _ = task.step(policy(observation))
            reward, *ends = (np.mean(jax.tree.leaves(each)) for each in outcome)
            total, is_over = total + reward, any(ends)
        returns.append(total)
    assert share_of_the_gap(np.mean(returns), task) > 0.75
    if name in ("r2d2", "impala", "ppo"):  # The exported state carries the memory.
        exported = jax.export.deserialize(bytearray(acmekit.export_policy(tmp_path)))
        for sign in (-1, 1):
            policy.reset()
            state = np.zeros(exported.in_avals[-1].shape, np.float32)
            for time in range(task.length):
                observation = np.float32([0 if time else sign, time / task.length])
                action, state = exported.call(observation, np.float32(0), state)
                assert action == policy(observation, 0.0)
    assert name != "impala" or float(rows(tmp_path, "learner")[-1]["policy_lag"]) < 4
    assert name != "maddpg" or {"return/speaker", "return/mover"} < rows(tmp_path, "evaluator")[-1].keys()


@left_to_3_13
@pytest.mark.slow
@pytest.mark.parametrize("name", ["dqn", "sac", "r2d2", "impala", "maddpg"])
def test_the_agent_learns_in_mixed_precision(name, tmp_path):
    agent, config, task, steps = CASES[name]
    mixed = experiment(agent, config | {"mixed_precision": True}, task, steps)
    result = train(mixed, tmp_path, num_envs=8, eval_episodes=40)
    assert share_of_the_gap(result.eval_return, task()) > 0.75


@not_on_3_10
@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "name",
    ["sac", "r2d2", "maddpg", pytest.param("dqn", marks=left_to_3_13), pytest.param("impala", marks=left_to_3_13)],
)
def test_the_agent_learns_across_processes(name, tmp_path):
    """On Reverb, DQN and IMPALA do so in tests/launch/test_launchers.py."""
    options = {"launcher": "processes", "num_envs": 8, "replay": "reverb"} if has_reverb() else TWO_ACTORS

    def score(seed):
        seeded = dataclasses.replace(experiment(*CASES[name]), seed=seed)
        result = train(seeded, tmp_path / str(seed), eval_episodes=40, **options)
        assert (result.status, result.launcher) == ("finished", "processes")
        return share_of_the_gap(result.eval_return, CASES[name][2]())

    # On Relay about one run in twenty ends without a working signal, in one process too.
    seeds = range(3) if name == "maddpg" else [0]
    assert any(score(seed) > 0.75 for seed in seeds)


@left_to_3_13
@pytest.mark.slow
@pytest.mark.parametrize("name", ["impala", "maddpg recurrent"])
def test_without_memory_the_same_agent_stays_at_chance(name, tmp_path):
    agent, config, task, steps = CASES[name]
    forgetful = experiment(agent, config | {"recurrent": False}, task, steps)
    result = train(forgetful, tmp_path, num_envs=8, eval_episodes=200, replay="memory")
    assert result.learner_steps > 100 and abs(result.eval_return) < 0.3


SMALL = {"hidden_sizes": (32,), "critic_sizes": (32,)}
DESCENDANTS = {
    "rainbow": ("dqn", "Rainbow", {"num_atoms": 21, "return_bounds": (0, 1)}),
    "quantile": ("dqn", "DQN", {"value_head": "quantile", "num_atoms": 11}),
    "munchausen": ("dqn", "Munchausen", {}),
    "tqc": ("sac", "TQC", {"critic_quantiles": 9, "dropped_quantiles": 1}),
    "droq": ("sac", "DroQ", {"samples_per_insert": 64, "policy_update_period": 4, "num_sgd_steps_per_step": 4}),
    "crossq": ("sac", "CrossQ", {"critic_sizes": (32, 32), "samples_per_insert": 32}),
    "simba": ("sac", "SimBa", SMALL),
}


@left_to_3_13
@pytest.mark.slow
@pytest.mark.parametrize("name", DESCENDANTS)
def test_a_descendant_passes_the_check_and_learns_its_parents_task(name, tmp_path):
    parent, agent, own = DESCENDANTS[name]
    _, config, task, steps = CASES[parent]
    descendant = experiment(agent, config | own, task, steps)
    check_builder(descendant.builder, task)
    result = train(descendant, tmp_path, num_envs=8, eval_episodes=40)
    assert share_of_the_gap(result.eval_return, task()) > 0.75
