"""The agents learn a task whatever the units of its observations and rewards."""

import dataclasses
import functools
import itertools

import gymnasium
import jax
import jax.export
import numpy as np
import optax
import pytest
from acme.types import Transition
from helpers import TINY, rows, train
from tiny_tasks import CASES, experiment, share_of_the_gap
from units import InUnits, Picture, Signal, TeamInUnits

import acmekit
from acmekit import losses, replay
from acmekit.builders import DQNBuilder, DQNConfig, IMPALAConfig, PPOBuilder, PPOConfig, SACConfig
from acmekit.envs import adapt
from acmekit.learners import LossOutput
from acmekit.networks import head, make_dqn_networks, mlp, normalised
from acmekit.runs import RunDirectory, serialisation

LEARNS = TINY | {"learning_rate": 0.01, "discount": 0.5, "epsilon_decay_steps": 400, "target_update_period": 20}


def dqn(task, steps=800, builder_class=DQNBuilder, **config):
    return acmekit.Experiment(builder_class(DQNConfig(**LEARNS | config)), task, steps)


@pytest.mark.long
@pytest.mark.parametrize(("name", "factor", "shift"), [("sac", 1000, 1000), ("r2d2", 1000, 1000), ("maddpg", 0.001, 0)])
def test_a_task_in_other_units_is_learned_as_well_as_the_original(name, factor, shift, tmp_path):
    agent, config, task, steps = CASES[name]
    task = Signal if name == "dqn" else task
    wrapper = TeamInUnits if name == "maddpg" else InUnits
    result = train(
        experiment(agent, config, lambda: wrapper(task(), factor, shift), steps), tmp_path, num_envs=8, eval_episodes=40
    )
    assert share_of_the_gap(result.eval_return / factor, task()) > 0.75


def test_without_normalising_the_same_task_is_not_learned(tmp_path):
    plain = dqn(lambda: InUnits(Signal(), shift=1000), normalise_observations=False)
    assert share_of_the_gap(train(plain, tmp_path, replay="memory", eval_episodes=40).eval_return, Signal) < 0.3


def test_an_alive_bonus_that_dwarfs_the_prize_is_taken_off(tmp_path):
    result = train(dqn(lambda: Signal(wage=1000)), tmp_path, replay="memory", eval_episodes=20)
    assert result.eval_return == 5 * 1000 + Signal.best
    assert float(rows(tmp_path, "learner")[-1]["reward_unit"]) < 2


def test_a_start_from_other_weights_measures_the_rewards_anew(tmp_path):
    train(dqn(lambda: Signal(prize=3000), 200), tmp_path / "first", replay="memory")
    train(dqn(Signal, 200), tmp_path / "second", replay="memory", init_from=str(tmp_path / "first"))
    assert float(rows(tmp_path / "second", "learner")[-1]["reward_unit"]) < 2


@pytest.mark.timeout(300)
@pytest.mark.parametrize("launcher", ["single", pytest.param("processes", marks=pytest.mark.long)])
def test_the_statistics_reach_actors_checkpoints_loaded_policies_and_exports(launcher, tmp_path):
    def task():
        return InUnits(Signal(), 1000, 1000)

    result = train(dqn(task, 1200, actor_priorities=True), tmp_path, launcher=launcher, eval_episodes=10)
    assert result.eval_return == 1000 * Signal.best
    assert np.mean([float(row["episode_return"]) for row in rows(tmp_path, "episodes")[-20:]]) > 4000

    policy = acmekit.load_policy(tmp_path)
    exported = jax.export.deserialize(bytearray(acmekit.export_policy(tmp_path)))
    for signal in range(3):
        observation = Signal().show(signal) * 1000 + 1000
        action, _ = exported.call(observation, np.float32(0), np.zeros(exported.in_avals[-1].shape, np.float32))
        assert policy(observation) == action == signal


class Rewritten(DQNBuilder):
    """DQN's loss, as written by someone who knows nothing of normalisers."""

    def make_loss(self, networks, environment_spec):
        def loss(parameters, batch, key):
            online, target, items = parameters.online["q"], parameters.target["q"], batch.data
            errors = jax.vmap(losses.dqn.td_error)(
                networks.q.apply(online, items.observation),
                items.action,
                items.reward,
                self.config.discount * items.discount,
                networks.q.apply(target, items.next_observation),
                networks.q.apply(online, items.next_observation),
            )
            return LossOutput(optax.huber_loss(errors).mean())

        return loss


def test_a_subclass_that_writes_out_its_parents_loss_equals_its_parent(tmp_path):
    weights = []
    for builder_class in (DQNBuilder, Rewritten):
        out = tmp_path / builder_class.__name__
        # With a tiny ε, Adam would make whole steps of gradients that are only rounding.
        train(dqn(lambda: Signal(prize=3000), 200, builder_class, priority_exponent=0, adam_eps=1e-3), out)
        weights.append(RunDirectory(out).checkpoints.latest().policy())
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-3), *weights)


def test_a_network_of_ones_own_opts_in(tmp_path):
    def network(spec):
        return lambda observation: head(mlp(normalised(spec.observations, observation), [16]), 3, "q")

    own = dataclasses.replace(dqn(lambda: InUnits(Signal(), 1000, 1000)), network_factory=network)
    assert train(own, tmp_path, replay="memory", eval_episodes=10).eval_return == 1000 * Signal.best


@pytest.mark.parametrize("is_on", [True, False])
def test_the_default_networks_follow_the_setting_when_they_are_made_by_hand(is_on, tmp_path):
    experiment = dqn(lambda: InUnits(Signal(), shift=1000), normalise_observations=is_on)
    by_hand = dataclasses.replace(experiment, network_factory=make_dqn_networks)
    assert (train(by_hand, tmp_path, eval_episodes=10).eval_return == Signal.best) == is_on


def test_weights_that_were_stored_without_normalisers_go_on_without_them():
    spec = adapt(Signal()).spaces.environment_spec()
    builder, key = DQNBuilder(DQNConfig(**LEARNS)), jax.random.PRNGKey(0)
    plain_builder = DQNBuilder(DQNConfig(**LEARNS, normalise_rewards=False))
    plain, networks = make_dqn_networks(spec, normalise=False), make_dqn_networks(spec)
    stored = plain_builder.make_learner(key, plain, iter(()), None, spec).save()
    seen = np.float32([Signal().show(0)] * 16)
    items = Transition(seen, np.zeros(16, np.int32), np.full(16, 500, np.float32), np.ones(16, np.float32), seen)
    dataset = itertools.repeat(replay.ReplaySample(replay.SampleInfo(*np.ones((4, 16))), items))
    learner = builder.make_learner(key, networks, dataset, None, spec)
    stored = stored._replace(parameters=stored.parameters._replace(updates=np.uint32(1)))
    learner.restore(serialisation.deserialise_into(learner.save(), serialisation.serialise(stored)))
    learner.step()
    weights, rewards = learner.get_variables(["q", "reward_statistics"])
    np.testing.assert_array_equal(networks.q.apply(weights, seen), plain.q.apply(weights, seen))
    np.testing.assert_array_equal(
        networks.q.apply(stored.parameters.online["q"], seen), plain.q.apply(stored.parameters.online["q"], seen)
    )
    assert rewards[1] == 1


class Glitching(Signal):
    """One reading and one reward in its life are a million times too large."""

    age = 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.age += 1
        factor = 1e6 if self.age == 7 else 1
        return observation * np.float32(factor), reward - (factor - 1), *rest


@pytest.mark.parametrize("agent", ["dqn", "ppo"])
def test_one_glitch_does_not_spoil_a_run(agent, tmp_path):
    ppo = PPOBuilder(PPOConfig(unroll_length=32, learning_rate=3e-3, discount=0.5))
    experiment = dqn(Glitching) if agent == "dqn" else acmekit.Experiment(ppo, Glitching, 4000)
    experiment = dataclasses.replace(experiment, eval_environment_factory=Signal)
    assert train(experiment, tmp_path, eval_episodes=10).eval_return == Signal.best


def test_ppo_learns_from_each_rollout_with_the_statistics_that_made_it(tmp_path):
    frozen = PPOBuilder(PPOConfig(unroll_length=16, learning_rate=1e-12, num_epochs=1))
    train(acmekit.Experiment(frozen, lambda: InUnits(gymnasium.make("Pendulum-v1"), 1000, 1000), 640), tmp_path)
    assert max(abs(float(row["approximate_kl"])) for row in rows(tmp_path, "learner")) < 1e-6


def test_a_setting_in_the_rewards_own_units_leaves_them_alone_unless_asked():
    assert SACConfig().reward_normaliser() and SACConfig(reward_scale=5, normalise_rewards=True).reward_normaliser()
    fixed = [
        dataclasses.replace(SACConfig(), entropy_coefficient=0.2),
        IMPALAConfig(reward_scale=0.1),
        DQNConfig(max_abs_reward=1),
        DQNConfig(value_head="categorical", return_bounds=(0, 100)),
    ]
    assert [config.reward_normaliser() for config in fixed] == [None] * 4


@pytest.mark.long
@pytest.mark.parametrize(
    "picture",
    [
        {"shape": (7, 7, 3), "axis": 0, "dark": 1, "bright": 2},
        {"shape": (2, 40, 36, 3), "axis": 1, "dtype": np.float32, "dark": 290, "bright": 295},
    ],
    ids=["small codes", "a stack in kelvin"],
)
def test_images_are_learned(picture, tmp_path):
    result = train(dqn(lambda: Picture(**picture), 600, learning_rate=1e-3), tmp_path, eval_episodes=10)
    assert result.eval_return == Signal.best
