import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from acmekit import losses
from acmekit.networks import TanhGaussian

T = 7
random = np.random.default_rng(0)
X = {name: np.float32(random.normal(size=(T, 3))) for name in ("q_tm1", "q_t", "selector")} | {
    "a": np.int32(random.integers(3, size=T)),
    "r": np.float32(random.normal(size=T)),
    "discount": np.float32([0.9, 0.9, 0.5, 0.9, 0.0, 0.9, 0.9]),
    "v": np.float32(random.normal(size=T + 1)),
    "rho": np.float32(np.exp(random.normal(size=T))),
    "z_tm1": np.float32(2 * random.normal(size=(T, 3, 5))),
    "z_t": np.float32(2 * random.normal(size=(T, 3, 5))),
    "atoms": np.linspace(-1, 2, 5, dtype=np.float32),
}
MASK = np.arange(T + 2) < T


def padded(*arrays):
    """Two further steps of nonsense, which `MASK` hides."""
    return [np.concatenate([array, np.full_like(array[:2], 2)]) for array in arrays]


@pytest.fixture(scope="module")
def rlax(tmp_path_factory):
    path = tmp_path_factory.mktemp("rlax") / "inputs.npz"
    np.savez(path, **X)
    script = Path(__file__).with_name("rlax_oracle.py")
    return json.loads(subprocess.run([sys.executable, script, path], capture_output=True, check=True).stdout)


def test_double_q_rescaled_n_step_and_vtrace_agree_with_rlax(rlax):
    arguments = [X[name] for name in ("q_tm1", "a", "r", "discount", "q_t", "selector")]
    np.testing.assert_allclose(jax.vmap(losses.dqn.td_error)(*arguments), rlax["double_q"], atol=1e-6)
    for n, expected in rlax["rescaled"].items():
        errors = losses.r2d2.td_errors(*padded(*arguments), MASK, int(n))
        # rlax's inverse loses about 1e-4 in float32.
        np.testing.assert_allclose(errors, [*expected, 0, 0], atol=5e-4)
    for lambda_, expected in rlax["vtrace"].items():
        result = losses.impala.vtrace(
            *padded(X["v"][:-1], X["v"][1:], X["r"], X["discount"], X["rho"]), MASK, float(lambda_)
        )
        np.testing.assert_allclose(result, np.pad(expected, [(0, 0), (0, 2)]), atol=1e-5)


def test_the_categorical_and_quantile_losses_agree_with_rlax(rlax):
    for t in range(T):
        z_tm1, z_t = X["z_tm1"][t, X["a"][t]], X["z_t"][t, X["selector"][t].argmax()]
        r_t, discount_t = X["r"][t], X["discount"][t]

        def categorical(logits, r_t=r_t, discount_t=discount_t, z_t=z_t):
            return losses.distributional.categorical_loss(logits, X["atoms"], r_t, discount_t, jax.nn.softmax(z_t))

        # rlax gives the cross-entropy, which is larger by the target's entropy. The gradient reveals the target.
        target = np.maximum(jax.nn.softmax(z_tm1) - jax.grad(categorical)(z_tm1), 1e-12)
        assert categorical(z_tm1) - target @ np.log(target) == pytest.approx(rlax["categorical"][t], abs=1e-4)
        quantile = losses.distributional.quantile_loss(z_tm1, r_t + discount_t * z_t)
        assert quantile == pytest.approx(rlax["quantile"][t], rel=1e-5)


def test_ppos_advantages_and_clipped_objective_agree_with_rlax(rlax):
    advantages = losses.ppo.advantages(X["v"][:-1], X["v"][1:], X["r"], X["discount"], np.ones(T, bool), 0.8)
    np.testing.assert_allclose(advantages, rlax["gae"], atol=1e-5)
    assert losses.ppo.clipped_losses(X["rho"], X["r"], 0.2).mean() == pytest.approx(rlax["clipped"], abs=1e-6)


def test_on_policy_vtrace_is_the_n_step_return():
    errors, _ = losses.impala.vtrace(X["v"][:-1], X["v"][1:], X["r"], X["discount"], np.ones(T), MASK[:T])
    returns = [X["v"][-1]]
    for t in reversed(range(T)):
        returns.insert(0, X["r"][t] + X["discount"][t] * returns[0])
    np.testing.assert_allclose(errors + X["v"][:-1], returns[:-1], atol=1e-5)


def test_rescaling_inverts_exactly_even_near_zero():
    x = np.float32([-1e4, -3, -1e-6, 0, 1e-6, 0.5, 1e4])
    np.testing.assert_allclose(losses.r2d2.unrescale(losses.r2d2.rescale(x)), x, rtol=1e-5)
    assert losses.r2d2.rescale(np.float32(8)) == pytest.approx(3 - 1 + 0.008)


def test_a_priority_mixes_the_largest_and_the_mean_error_of_real_steps():
    priority = losses.r2d2.priority(np.float32([1, -3, 100]), np.array([True, True, False]), 0.9)
    assert priority == pytest.approx(0.9 * 3 + 0.1 * 2)


def test_rare_items_get_the_largest_importance_weight():
    np.testing.assert_allclose(losses.importance_weights(np.float32([0.1, 0.4]), 0.5), [1, 0.5])


@pytest.mark.parametrize("mean", [0.3, 12.0])
def test_the_squashed_density_is_the_gaussian_one_over_the_slope_of_tanh(mean):
    key, means, std = jax.random.PRNGKey(0), np.full((4, 2), mean, np.float32), 0.5
    action, log_prob = TanhGaussian(means, np.log(np.full((4, 2), std))).sample_and_log_prob(key)
    raw = means + std * np.asarray(jax.random.normal(key, means.shape), np.float64)
    density = np.exp(-0.5 * ((raw - means) / std) ** 2) / (std * np.sqrt(2 * np.pi)) * np.cosh(raw) ** 2
    np.testing.assert_allclose(action, np.tanh(raw), atol=1e-6)
    np.testing.assert_allclose(log_prob, np.log(density).sum(-1), rtol=1e-5, atol=1e-5)


def test_the_temperature_rises_while_the_entropy_is_below_its_target():
    slope = jax.grad(losses.sac.temperature_loss)
    assert slope(0.0, np.float32([2.0]), -1.0) < 0 < slope(0.0, np.float32([0.0]), -1.0)


def test_gumbel_softmax_is_one_hot_at_the_policys_frequencies_and_has_a_gradient():
    logits, key = np.log(np.tile(np.float32([0.2, 0.8]), (4000, 1))), jax.random.PRNGKey(0)
    samples = losses.maddpg.gumbel_softmax(key, logits)
    assert set(np.unique(samples)) == {0, 1} and samples[:, 1].mean() == pytest.approx(0.8, abs=0.03)
    assert (jax.grad(lambda each: losses.maddpg.gumbel_softmax(key, each)[:, 1].sum())(logits)[:, 1] >= 0).all()
