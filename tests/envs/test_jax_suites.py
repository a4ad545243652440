"""The suites written in JAX, against each suite's own trajectory."""

import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from acmekit import UsageError
from acmekit.envs import NamedEnvironment, jax_suites, make_batch, make_environment
from acmekit.envs.pure import PureBatch
from acmekit.types import row

# CI installs the suites on the newest stack alone.
needs_suites = pytest.mark.skipif(sys.version_info < (3, 13), reason="the JAX suites are not installed")


def build(name, **arguments):
    return NamedEnvironment(name, arguments)()


def play(environment, actions):
    """Plays one copy. Returns, for each action, the suite's state before it and its key, and our step."""
    batch = PureBatch(environment, with_state=True)
    state, _ = jax.jit(batch.reset)(jax.random.split(jax.random.PRNGKey(0), 1))
    step, played = jax.jit(batch.step), []
    for action in actions:
        episode = row(jax.device_get(state), 0)
        state, result, _ = step(state, jax.tree.map(lambda leaf: np.asarray(leaf)[None], action))
        key = jax.random.fold_in(episode.step_key, episode.steps)
        played.append((episode.environment, key, row(jax.device_get(result), 0)))
    return played


def ends(played):
    """The number and the discount of each step that ended an episode."""
    return [(time + 1, step.discount.tolist()) for time, (_, _, step) in enumerate(played) if step.last]


@needs_suites
@pytest.mark.parametrize(("task", "dtype"), [("Breakout-MinAtar", np.int8), ("DiscountingChain-bsuite", np.float32)])
def test_gymnax_gives_its_own_steps_up_to_the_final_observation(task, dtype):
    environment = build(f"gymnax/{task}", max_episode_steps=4)
    own_step = jax.jit(environment.environment.step_env)
    played = play(environment, [1] * 8)

    for state, key, step in played:
        observation, _, reward, _, _ = own_step(key, state, 1, environment.params)
        chex.assert_trees_all_close((step.observation, step.reward), (observation, reward))
        assert step.observation.dtype == dtype
    assert ends(played) == [(4, 1), (8, 1)]


@needs_suites
@pytest.mark.parametrize(("x_threshold", "discount"), [(2.4, 1), (0.0, 0)])
def test_gymnax_keeps_a_termination_in_the_last_step_apart_from_the_limit(x_threshold, discount):
    environment = build("gymnax/CartPole-v1", max_episode_steps=1, x_threshold=x_threshold)

    assert ends(play(environment, [0])) == [(1, discount)]


@needs_suites
def test_an_argument_reaches_a_gymnax_constructor_and_frames_are_drawn():
    environment = make_environment("gymnax/Catch-bsuite", 0, rows=6, render_mode="rgb_array")

    assert environment.reset().observation.shape == (6, 5)
    assert environment.render().shape[2:] == (3,)


@needs_suites
@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("gymnax/Cartpole-v0", {}, "Did you mean gymnax/CartPole-v1"),
        ("craftax/x", {}, "There are craftax/Craftax-Classic-Pixels-v1, "),
        ("gymnax/CartPole-v1", {"gravty": 1}, "Did you mean gravity"),
        ("gymnax/CartPole-v1", {"gravity": "low"}, "like its default, 9.8"),
        ("gymnax/CartPole-v1", {"max_episode_steps": 0}, "whole number from 1"),
        ("jaxmarl/MPE_simple_v3", {"dampng": 1}, "Did you mean damping"),
    ],
)
def test_a_mistyped_name_or_argument_is_refused(name, arguments, message):
    with pytest.raises(UsageError, match=message):
        build(name, **arguments)


def test_a_missing_suite_is_refused_with_a_command_that_keeps_jax(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnax", None)
    monkeypatch.delitem(sys.modules, f"{jax_suites.__name__}.gymnax", raising=False)

    with pytest.raises(UsageError, match=f"needs gymnax.*\n.*jax=={jax.__version__} .* --no-deps gymnax"):
        build("gymnax/CartPole-v1")


@needs_suites
def test_jumanji_gives_its_own_steps_and_bootstraps_its_limit():
    environment = build("jumanji/Snake-v1", num_rows=4, num_cols=4, max_episode_steps=1)
    own_step, discounts = jax.jit(environment.environment.step), set()

    for time, (state, _, step) in enumerate(play(environment, [0, 1, 2, 3] * 4)):
        _, own = own_step(state, time % 4)
        chex.assert_trees_all_close((step.observation, step.reward), (own.observation._asdict(), own.reward))
        assert step.last and own.discount == 0
        assert step.discount == state.action_mask[time % 4]  # Only an illegal move terminates.
        discounts.add(float(step.discount))
    assert discounts == {0, 1}


@needs_suites
def test_a_jumanji_mask_of_combinations_makes_them_one_choice_and_one_by_agent_is_joined():
    from jumanji.environments.logic.minesweeper.generator import UniformSamplingGenerator

    environment = build("jumanji/Minesweeper-v0", generator=UniformSamplingGenerator(2, 3, num_mines=1))
    ((_, _, step),) = play(environment, [5])
    cleaner = build("jumanji/Cleaner-v0")

    assert environment.action_space == spaces.Discrete(6)
    assert step.observation["action_mask"].tolist() == [1, 1, 1, 1, 1, 0]
    assert cleaner.action_space == spaces.MultiDiscrete([4] * 3)
    assert cleaner.observation_space["action_mask"].shape == (12,)


@needs_suites
def test_jaxmarl_gives_its_own_steps_in_the_spaces_and_the_length_of_pettingzoo():
    environment = build("jaxmarl/MPE_simple_speaker_listener_v4")
    peer = make_batch(NamedEnvironment("mpe2/simple_speaker_listener"), [0])
    played = play(environment, [{"listener": np.array([3]), "speaker": np.array([1])}] * 26)

    for state, key, step in played:
        own, _, rewards, _, _ = environment.environment.step_env(key, state, {"listener_0": 3, "speaker_0": 1})
        expected = {"listener": own["listener_0"][None], "speaker": own["speaker_0"][None]}
        chex.assert_trees_all_close(step.observation["agents"], expected, atol=1e-6)
        np.testing.assert_allclose(step.reward, [rewards["listener_0"], rewards["speaker_0"]], atol=1e-6)
    assert ends(played) == [(25, [1, 1])]
    assert PureBatch(environment).spaces.environment_spec() == peer.spaces.environment_spec()


@needs_suites
def test_smax_has_masks_and_a_global_state():
    environment = build("jaxmarl/SMAX", scenario="3m", max_episode_steps=7)
    observations = PureBatch(environment, with_state=True).spaces.environment_spec().observations

    assert observations["agents"]["ally"]["action_mask"].shape == (3, 8)
    assert observations["state"].shape == (environment.environment.state_size,)
    assert environment.max_episode_steps == environment.environment.max_steps == 7


@needs_suites
def test_playground_gives_its_own_steps_from_starts_that_differ():
    environment = build("playground/PendulumSwingup", action_repeat=2, episode_length=4)
    reset, step = jax.jit(environment.reset), jax.jit(environment.step)
    own_step, action = jax.jit(environment.environment.step), jnp.full(1, 0.5)
    state, first = reset(jax.random.PRNGKey(0))
    once = own_step(state, action)
    twice = own_step(once, action)

    chex.assert_trees_all_close(step(state, action, None)[1:3], (twice.obs, once.reward + twice.reward), atol=1e-5)
    assert environment.max_episode_steps == 2
    assert (first != reset(jax.random.PRNGKey(1))[1]).any()


@needs_suites
def test_craftax_gives_its_own_steps_and_only_death_terminates():
    environment = build("craftax/Craftax-Classic-Symbolic-v1", map_size=[16, 16], max_episode_steps=1)
    shapes, _ = jax.eval_shape(environment.reset, jax.random.PRNGKey(0))
    state = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), shapes.replace(state_rng=None))
    state = state.replace(
        timestep=np.int32(0), state_rng=jax.random.PRNGKey(0)
    )  # Generating a world compiles for long.
    own_params = environment.environment.default_params.replace(max_timesteps=1)

    @jax.jit
    def both(state, key):
        return environment.step(state, 0, key)[1:], environment.environment.step_env(key, state, 0, own_params)

    for health, is_terminal in [(9, False), (-9, True)]:
        (observation, reward, terminated), own = both(state.replace(player_health=np.int32(health)), state.state_rng)
        chex.assert_trees_all_close((observation, reward), (own[0], own[2]))
        assert own[3] and terminated == is_terminal
    assert shapes.map.shape == (16, 16)
