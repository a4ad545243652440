"""DQN's and SAC's whole losses, against derivations in NumPy."""

import jax
import numpy as np
import pytest
from acme.types import Transition
from gymnasium import spaces
from helpers import Sampled, parameters_of, spec_of

from acmekit.builders import CrossQConfig, DQNBuilder, DQNConfig, SACBuilder, SACConfig, TQCConfig
from acmekit.networks import TanhGaussian
from acmekit.types import Batch

KEY = jax.random.PRNGKey(1)
REWARD = np.float32(3 * np.random.default_rng(0).normal(size=8))
DISCOUNT = np.float32([0.81, 0, 1, 0.9] * 2)
PROBABILITY = np.float32(np.random.default_rng(0).uniform(0.01, 0.1, 8))


@pytest.mark.parametrize("double_q", [True, False])
def test_dqn_loss_and_priorities_with_masks_and_annealed_weights(double_q):
    space = spaces.Dict(x=spaces.Box(-1, 1, (2,)), action_mask=spaces.MultiBinary(3))
    spec = spec_of(Sampled(space, spaces.Discrete(3)))
    builder = DQNBuilder(DQNConfig(double_q=double_q, discount=0.9, importance_sampling_anneal_updates=100))
    networks, parameters = parameters_of(builder, spec)
    parameters = parameters._replace(updates=np.uint32(50))
    legal = np.int8([[1, 1, 0], [0, 1, 1], [1, 0, 1], [1, 1, 1]] * 2)
    random = np.random.default_rng(1)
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
    random = np.random.default_rng(1)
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
    spec = spec_of(Sampled(spaces.Box(-1, 1, (3,)), spaces.Box(2, 6, (2,))))
    builder = SACBuilder(SACConfig(hidden_sizes=(8,)))
    first, second = builder.make_parts(KEY, builder.make_networks(spec), spec)["critic"].params
    assert not np.allclose(first["linear"]["w"], second["linear"]["w"])


def softmax(logits):
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def quantile_huber(quantiles, targets):
    """Equation 10 of Dabney et al. (2018), pair by pair, summed over the quantiles."""
    total = 0.0
    for index, quantile in enumerate(quantiles):
        for error in targets - quantile:
            huber = error**2 / 2 if abs(error) < 1 else abs(error) - 0.5
            total += abs((2 * index + 1) / (2 * len(quantiles)) - (error < 0)) * huber / len(targets)
    return total


def projected(returns, probabilities, atoms):
    """Algorithm 1 of Bellemare et al. (2017)."""
    target = np.zeros(len(atoms) + 1)
    places = (returns.clip(atoms[0], atoms[-1]) - atoms[0]) / (atoms[1] - atoms[0])
    for place, probability in zip(places, probabilities, strict=True):
        target[int(place)] += probability * (1 - place % 1)
        target[int(place) + 1] += probability * (place % 1)
    return target[:-1]


@pytest.mark.parametrize("munchausen", [False, True])
@pytest.mark.parametrize("value_head", ["mean", "categorical", "quantile"])
def test_each_of_dqns_heads_with_double_q_or_munchausens_target(value_head, munchausen):
    space = spaces.Dict(x=spaces.Box(-1, 1, (2,)), action_mask=spaces.MultiBinary(3))
    spec = spec_of(Sampled(space, spaces.Discrete(3)))
    head = {"value_head": value_head, "num_atoms": 5, "return_bounds": (-4, 4)}
    builder = DQNBuilder(DQNConfig(**head, munchausen=munchausen, munchausen_temperature=0.5, discount=0.9))
    networks, parameters = parameters_of(builder, spec)
    legal = np.int8([[1, 1, 0], [0, 1, 1], [1, 0, 1], [1, 1, 1]] * 2)
    random = np.random.default_rng(1)
    before, after = ({"x": np.float32(random.normal(size=(8, 2))), "action_mask": legal} for _ in range(2))
    action = np.int32([0, 1, 2, 0, 1, 2, 0, 1])
    batch = Batch(Transition(before, action, REWARD, DISCOUNT, after), np.ones(8, np.float32))
    output = jax.jit(builder.make_loss(networks, spec))(parameters, batch, KEY)

    atoms = np.linspace(-4, 4, 5)
    mean_of = {"mean": lambda z: z, "categorical": lambda z: softmax(z) @ atoms, "quantile": lambda z: z.mean(-1)}
    z_tm1, z_online, z_old, z_t = (
        np.float64(networks.q.apply(weights["q"], seen))
        for weights in (parameters.online, parameters.target)
        for seen in (before, after)
    )
    expected = []
    for item, (reward, discount) in enumerate(zip(REWARD, 0.9 * DISCOUNT, strict=True)):
        q_online, q_old, q_t = (
            np.where(legal[item], mean_of[value_head](z[item]), -np.inf) for z in (z_online, z_old, z_t)
        )
        policy = np.eye(3)[q_online.argmax()]
        if munchausen:  # Equation 2 of Vieillard et al. (2020).
            policy = softmax(q_t / 0.5)
            reward = reward + 0.9 * np.clip(0.5 * np.log(softmax(q_old / 0.5)[action[item]]), -1, 0)
            reward -= discount * sum(0.5 * each * np.log(each) for each in policy if each)
        taken = z_tm1[item, action[item]]
        if value_head == "categorical":
            target = projected(reward + discount * atoms, policy @ softmax(z_t[item]), atoms)
            expected.append(sum(p * np.log(p / q) for p, q in zip(target, softmax(taken), strict=True) if p))
        elif value_head == "quantile":
            expected.append(quantile_huber(taken, reward + discount * policy @ z_t[item]))
        else:
            error = abs(reward + discount * policy @ z_t[item] - taken)
            expected.append(error**2 / 2 if error < 1 else error - 0.5)
    assert output.loss == pytest.approx(np.mean(expected), rel=1e-4)


def sac_losses(config):
    """The networks and weights, the items, both losses, and fresh actions with their log-densities at both ends."""
    spec = spec_of(Sampled(spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (2,))))
    builder = SACBuilder(config)
    networks, parameters = parameters_of(builder, spec)
    random = np.random.default_rng(1)
    before, after = np.float32(random.normal(size=(2, 8, 3)))
    items = Transition(before, np.float32(random.uniform(-1, 1, (8, 2))), REWARD, DISCOUNT, after)
    batch = Batch(items, np.ones(8, np.float32))
    outputs = [jax.jit(loss)(parameters, batch, KEY) for loss in builder.make_loss(networks, spec).values()]
    policies = [TanhGaussian(*networks.policy.apply(parameters.online["policy"], seen)) for seen in (before, after)]
    return networks, parameters, items, outputs, [policy.sample_and_log_prob(KEY) for policy in policies]


def test_tqc_drops_the_highest_of_both_critics_quantiles_and_its_policy_takes_the_mean_of_all():
    config = TQCConfig(
        discount=0.9, hidden_sizes=(8,), critic_quantiles=4, dropped_quantiles=1, entropy_coefficient=0.3
    )
    networks, parameters, items, (critic, policy), ((a_tm1, log_prob_tm1), (a_t, log_prob_t)) = sac_losses(config)

    def twins(weights, *inputs):
        return np.array([networks.critic.apply(each, *inputs) for each in weights["critic"]])

    z_tm1, z_t = (
        twins(parameters.online, items.observation, items.action),
        twins(parameters.target, items.next_observation, a_t),
    )
    expected = 0.0
    for item in range(8):
        kept = np.array(sorted(z_t[:, item].ravel())[:6])
        targets = REWARD[item] + 0.9 * DISCOUNT[item] * (kept - 0.3 * float(log_prob_t[item]))
        expected += sum(quantile_huber(twin[item], targets) for twin in z_tm1) / 4 / 8
    assert critic.loss == pytest.approx(expected, rel=1e-4)
    values = twins(parameters.online, items.observation, a_tm1)
    assert policy.loss == pytest.approx(float(0.3 * log_prob_tm1.mean() - values.mean()), rel=1e-4)


def test_crossq_normalises_both_ends_of_its_transitions_together_and_has_no_target():
    config = CrossQConfig(discount=0.9, hidden_sizes=(8,), critic_sizes=(8,), entropy_coefficient=0.3)
    _, parameters, items, (critic, _), (_, (a_t, log_prob_t)) = sac_losses(config)
    inputs = np.block([[items.observation, items.action], [items.next_observation, np.array(a_t)]])

    def batch_norm(x, weights):
        return (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-3) * weights["scale"] + weights["offset"]

    def values(weights):
        hidden = batch_norm(inputs, weights["batch_renorm"]) @ weights["linear"]["w"] + weights["linear"]["b"]
        hidden = batch_norm(np.maximum(hidden, 0), weights["batch_renorm_1"])
        return hidden @ weights["value"]["w"][:, 0] + weights["value"]["b"]

    q_tm1, q_t = np.split(np.array([values(each) for each in parameters.online["critic"]]), 2, axis=1)
    targets = REWARD + 0.9 * DISCOUNT * (q_t.min(0) - 0.3 * np.array(log_prob_t))
    assert critic.loss == pytest.approx(0.5 * ((q_tm1 - targets) ** 2).sum(0).mean(), rel=1e-4)
    assert not parameters.target
    old_mean = parameters.online["critic"][1]["state:batch_renorm"]["mean"]
    new_mean = critic.statistics["critic"][1]["state:batch_renorm"]["mean"]
    np.testing.assert_allclose(new_mean, 0.99 * old_mean + 0.01 * inputs.mean(0), atol=1e-6)
