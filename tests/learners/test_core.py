"""The pure core gives what its host gives, under JAX's transformations."""

import functools
from types import SimpleNamespace

import haiku as hk
import jax
import numpy as np
import optax
import pytest
from acme.types import Transition
from helpers import spec_of

from acmekit import specs
from acmekit.builders import SACBuilder, SACConfig
from acmekit.learners import (
    Batch,
    Learner,
    LearnerCore,
    LossOutput,
    Minibatches,
    Part,
    RewardNormaliser,
    shuffled_epochs,
)
from acmekit.networks import as_network, normalised
from acmekit.replay import ReplaySample, SampleInfo
from acmekit.testing import Reach

STEPS, ITEMS, BATCH_SIZE = 3, 8, 4
SPEC = specs.Array((3,), np.float32)
NETWORK = as_network(lambda observation: hk.Linear(1)(normalised(SPEC, observation))[:, 0])
assert_close = functools.partial(jax.tree.map, functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5))


def regress(parameters, batch, key):
    errors = NETWORK.apply(parameters.online["value"], batch.data.observation) - batch.data.reward
    return LossOutput((errors**2).mean(), priorities=abs(errors))


def wander(parameters, batch, key):
    return LossOutput(parameters.online["delayed"] * jax.random.normal(key))


def two_epochs(parameters, items, key):
    return Minibatches(items, shuffled_epochs(key, ITEMS, BATCH_SIZE, 2))


def core_of(key, minibatches=None):
    """It has both normalisers, a target, a delayed loss, randomness and priorities."""
    weights = NETWORK.init(key, specs.zeros(SPEC, 1))
    parts = {
        "value": Part(weights, optax.sgd(0.1), acts=True, target_period=2, reward_normaliser=RewardNormaliser(0.9)),
        "delayed": Part(np.float32(0), optax.sgd(0.1), period=4),
    }
    return LearnerCore(key, parts, {"value": regress, "delayed": wander}, BATCH_SIZE, minibatches=minibatches)


def super_batches():
    """`[step, item, ...]`"""
    random = np.random.default_rng(0)
    observation = np.float32(random.normal(100, 10, (STEPS, ITEMS, 3)))
    reward = np.float32(random.normal(0, 50, (STEPS, ITEMS)))
    ones = np.ones((STEPS, ITEMS), np.float32)
    return Batch(Transition(observation, (), reward, ones, ()), ones)


def on_a_host(core):
    """The learner after all steps, with what it logged and the priorities that it sent."""
    info = SampleInfo(*np.ones((4, ITEMS)))
    data = super_batches().data
    samples = (ReplaySample(info, jax.tree.map(lambda leaf: leaf[step], data)) for step in range(STEPS))  # noqa: B023
    logged, priorities = [], []
    learner = Learner.from_core(
        core,
        samples,
        update_priorities=lambda keys, values: priorities.append(values),
        logger=SimpleNamespace(write=logged.append),
    )
    for _ in range(STEPS):
        learner.step()
    return learner, logged, priorities


@pytest.mark.stack
def test_a_scan_over_steps_gives_the_hosts_state_metrics_and_priorities():
    core = core_of(jax.random.PRNGKey(0))
    state, outputs = jax.lax.scan(core.step, core.init(), super_batches())
    learner, logged, priorities = on_a_host(core)
    assert_close(state, learner.save())
    assert_close([core.policy(state)], learner.get_variables(["policy"]))
    assert_close(outputs.priorities.reshape(STEPS, ITEMS), np.array(priorities))
    assert_close(outputs.metrics["value_loss"].mean(1), np.array([row["value_loss"] for row in logged]))
    assert outputs.is_measured["delayed_loss"].ravel().tolist() == [False, False, False, True, False, False]
    assert_close(outputs.metrics["delayed_gradient_norm"][1, 1], logged[1]["delayed_gradient_norm"])


@pytest.mark.parametrize("minibatches", [None, two_epochs])
def test_seeds_under_vmap_each_give_what_a_host_gives_for_that_seed(minibatches):
    def train(key):
        core = core_of(key, minibatches)
        state, _ = jax.lax.scan(core.step, core.init(), super_batches())
        return state

    keys = jax.random.split(jax.random.PRNGKey(0), 2)
    states = jax.jit(jax.vmap(train))(keys)
    learner, *_ = on_a_host(core_of(keys[1], minibatches))
    assert_close(jax.tree.map(lambda leaf: leaf[1], states), learner.save())
    first, second = states.parameters.online["delayed"]
    assert first != second


def test_a_builder_hands_over_a_core_for_each_seed_without_a_host():
    builder, spec = SACBuilder(SACConfig(hidden_sizes=(4,))), spec_of(Reach())
    networks = builder.make_networks(spec)
    keys = jax.random.split(jax.random.PRNGKey(0), 2)
    states = jax.jit(jax.vmap(lambda key: builder.make_learner_core(key, networks, spec).init()))(keys)
    learner = builder.make_learner(keys[1], networks, iter(()), None, spec)
    assert_close(jax.tree.map(lambda leaf: leaf[1], states), learner.save())
