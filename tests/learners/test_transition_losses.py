"""The builders' whole losses, against derivations in NumPy."""

import jax
import numpy as np
import pytest
from acme.types import Transition
from gymnasium import spaces
from helpers import Sampled, parameters_of, spec_of

from acmekit.builders import DQNBuilder, DQNConfig, SACBuilder, SACConfig
from acmekit.networks import TanhGaussian
from acmekit.types import Batch

random, KEY = np.random.default_rng(0), jax.random.PRNGKey(1)
REWARD, DISCOUNT = np.float32(3 * random.normal(size=8)), np.float32([0.81, 0, 1, 0.9] * 2)
PROBABILITY = np.float32(random.uniform(0.01, 0.1, 8))


@pytest.mark.parametrize("double_q", [True, False])
def test_dqn_loss_and_priorities_with_masks_and_annealed_weights(double_q):
    space = spaces.Dict(x=spaces.Box(-1, 1, (2,)), action_mask=spaces.MultiBinary(3))
    spec = spec_of(Sampled(space, spaces.Discrete(3)))
    builder = DQNBuilder(DQNConfig(double_q=double_q, discount=0.9, importance_sampling_anneal_updates=100))
    networks, parameters = parameters_of(builder, spec)
    parameters = parameters._replace(updates=np.uint32(50))
    legal = np.int8([[1, 1, 0], [0, 1, 1], [1, 0, 1], [1, 1, 1]] * 2)
    before, after = ({"x": np.float32(random.normal(size=(8, 2))), "action_mask": legal} for _ in range(2))
    action, each = np.int32(random.integers(3, size=8)), np.arange(8)
    batch = Batch(Transition(before, action, REWARD, DISCOUNT, after), PROBABILITY)
    output = jax.jit(builder.make_loss(networks, spec))(parameters, batch, KEY)

    online, target, q = parameters.online["q"], parameters.target["q"], jax.jit(networks.q.apply)
    chosen = np.where(legal, q(online if double_q else target, after), -np.inf).argmax(-1)
    error = abs(
        REWARD + 0.9 * DISCOUNT * np.array(q(target, after))[each, chosen] - np.array(q(online, before))[each, action]
    )
    weights = PROBABILITY**-0.7 / (PROBABILITY**-0.7).max()  # Halfway from 0.4 to 1.
    assert output.loss == pytest.approx(np.mean(weights * np.where(error < 1, error**2 / 2, error - 0.5)), rel=1e-4)
    np.testing.assert_allclose(output.priorities, error, atol=1e-4)


def test_sac_losses_use_the_smaller_twin_fresh_actions_and_unit_bounds():
    spec = spec_of(Sampled(spaces.Box(-1, 1, (3,)), spaces.Box(2, 6, (2,))))
    builder = SACBuilder(SACConfig(discount=0.9, hidden_sizes=(8,)))
    networks, parameters = parameters_of(builder, spec)
    before, after = np.float32(random.normal(size=(2, 8, 3)))
    action = np.float32(random.uniform(2, 6, (8, 2)))
    batch = Batch(Transition(before, action, REWARD, DISCOUNT, after), np.ones(8, np.float32))
    critic, policy = (jax.jit(loss)(parameters, batch, KEY) for loss in builder.make_loss(networks, spec).values())

    def sample(seen):
        return TanhGaussian(*networks.policy.apply(parameters.online["policy"], seen)).sample_and_log_prob(KEY)

    def twins(weights, seen, unit_action):
        return np.array([networks.critic.apply(each, seen, unit_action) for each in weights["critic"]])

    log_alpha = parameters.online["log_temperature"]
    fresh, log_prob = sample(after)
    target = REWARD + 0.9 * DISCOUNT * (twins(parameters.target, after, fresh).min(0) - np.exp(log_alpha) * log_prob)
    squares = (twins(parameters.online, before, (action - 4) / 2) - target) ** 2
    assert critic.loss == pytest.approx(float(0.5 * squares.sum(0).mean()), rel=1e-4)
    fresh, log_prob = sample(before)
    actor = np.mean(np.exp(log_alpha) * log_prob - twins(parameters.online, before, fresh).min(0))
    assert policy.loss == pytest.approx(float(actor + log_alpha * (-log_prob.mean() + 2)), rel=1e-4)


def test_the_twins_start_apart():
    spec, builder = (
        spec_of(Sampled(spaces.Box(-1, 1, (3,)), spaces.Box(2, 6, (2,)))),
        SACBuilder(SACConfig(hidden_sizes=(8,))),
    )
    first, second = builder.make_parts(KEY, builder.make_networks(spec), spec)["critic"].params
    assert not np.allclose(first["linear"]["w"], second["linear"]["w"])
