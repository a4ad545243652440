"""Environments written in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from helpers import tiny, train

import acmekit
from acmekit import UsageError
from acmekit.envs import JaxEnvironment, adapt, make_batch
from acmekit.envs.pure import PureBatch


class Walk(JaxEnvironment):
    """Starts at 0, moves by -1, 0 or 1, is paid its position, and terminates at 2."""

    observation_space = spaces.Dict(position=spaces.Discrete(9, start=-4), noise=spaces.Box(0, 1, (2,)))
    action_space = spaces.Discrete(3, start=-1)
    max_episode_steps = 3

    def reset(self, key):
        return jnp.int32(0), {"position": 0, "noise": jax.random.uniform(key, (2,))}

    def step(self, state, action, key):
        position = state + action
        return position, {"position": position, "noise": jax.random.uniform(key, (2,))}, position, position == 2


class Echo(JaxEnvironment):
    """Pays 1 for naming the symbol that it shows."""

    observation_space = action_space = spaces.Discrete(3)
    max_episode_steps = 5

    def reset(self, key):
        symbol = jax.random.randint(key, (), 0, 3)
        return symbol, symbol

    def step(self, state, action, key):
        return *self.reset(key), action == state, False


FORWARD_AND_BACK = np.array([2, 0], np.int32)


def scanned(batch, keys, length):
    def step(state, _):
        state, step, next_observations = batch.step(state, FORWARD_AND_BACK)
        return state, (step, next_observations)

    return jax.lax.scan(step, batch.reset(keys)[0], length=length)[1]


@pytest.mark.stack
@pytest.mark.parametrize("make_key", [jax.random.PRNGKey, jax.random.key])
def test_a_time_limit_bootstraps_a_termination_does_not_and_both_keep_their_final_observation(make_key):
    steps, next_observations = scanned(PureBatch(Walk()), jax.random.split(make_key(0)), 4)

    assert steps.reward.T.tolist() == [[1, 2, 1, 2], [-1, -2, -3, -1]]
    assert steps.last.T.tolist() == [[False, True, False, True], [False, False, True, False]]
    assert steps.discount.T.tolist() == [[1, 0, 1, 0], [1, 1, 1, 1]]
    assert (steps.observation["position"].T - 4).tolist() == steps.reward.T.tolist()
    assert (next_observations["position"].T - 4).tolist() == [[1, 0, 1, 0], [-1, -2, 0, -1]]
    noise = np.concatenate([steps.observation["noise"].ravel(), next_observations["noise"][steps.last].ravel()])
    assert len(set(noise.tolist())) == len(noise)


def test_the_host_batch_and_the_dm_env_adapter_give_the_steps_of_a_scan():
    expected, _ = scanned(PureBatch(Walk()), jnp.array([jax.random.PRNGKey(7), jax.random.PRNGKey(8)]), 4)
    batch, alone = make_batch(Walk, [7, 8]), adapt(Walk(), seed=7)
    batch.reset()
    alone.reset()

    for time in range(4):
        step, _, first = batch.step(FORWARD_AND_BACK)
        jax.tree.map(lambda own, scan, time=time: np.testing.assert_array_equal(own, scan[time]), step, expected)
        assert first.tolist() == step.last.tolist()
    for time in range(2):
        timestep = alone.step(np.int32(2))
        np.testing.assert_array_equal(timestep.observation["noise"], expected.observation["noise"][time, 0])
    assert timestep.last() and timestep.discount == 0


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ((0, 0, 0.0), "must return .state, observation, reward, terminated"),
        ((0, jnp.zeros(2, int), 0.0, False), r"observation has shape \(2,\)"),
        ((0, 0.5, 0.0, False), "its space cannot hold"),
        ((0, {"symbol": 0}, 0.0, False), "one array for each"),
        ((0, 0, jnp.zeros(3), False), r"reward has shape \(3,\)"),
    ],
)
def test_a_step_that_does_not_fit_the_spaces_is_refused(result, message):
    environment = Echo()
    environment.step = lambda *_: result
    batch = make_batch(lambda: environment, [0])
    batch.reset()

    with pytest.raises(UsageError, match=message):
        batch.step(np.zeros(1, np.int32))


def test_dqn_learns_one_and_is_evaluated_on_it(tmp_path):
    experiment = tiny(Echo, 1500, epsilon_decay_steps=500, discount=0.5, learning_rate=5e-3, n_step=1)

    assert train(experiment, tmp_path, num_envs=4).eval_return == 5
    assert acmekit.evaluate(tmp_path, experiment, episodes=3)["return_mean"] == 5
