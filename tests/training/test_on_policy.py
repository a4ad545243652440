"""No stale data reaches an on-policy learner, however its builder was put together."""

import copy
import dataclasses
import itertools
import json

import gymnasium
import jax.numpy as jnp
import pytest
from helpers import MATCH, needs_reverb, read, rows, started, train, wait_until
from nodes import HAS_LAUNCHPAD, LAUNCHERS, kill, pid_of
from tiny_tasks import CASES, experiment, share_of_the_gap

import acmekit
from acmekit import RunError, UsageError, replay
from acmekit.actors import Actor
from acmekit.adders import EpisodeAdder
from acmekit.builders import DQNBuilder, IMPALABuilder, IMPALAConfig, PPOBuilder, PPOConfig, SecondTableBuilder
from acmekit.cli import main
from acmekit.learners import LearnerWrapper
from acmekit.testing import Match

ENGINES = ["memory", pytest.param("reverb", marks=[pytest.mark.long, needs_reverb])]
SMALL = {"hidden_sizes": (8,), "batch_size": 6, "sequence_length": 4, "learning_rate": 0.02}
RAW = {"normalise_observations": False, "normalise_rewards": False}


class Intolerant(IMPALABuilder):
    """Fails the run on any step whose action was taken by other weights than the learner's."""

    def make_loss(self, networks, environment_spec):
        plain = super().make_loss(networks, environment_spec)

        def loss(parameters, batch, key):
            output = plain(parameters, batch, key)
            return output._replace(loss=jnp.where(output.metrics["log_rho"] < 1e-6, output.loss, jnp.nan))

        return loss


class HandBuilt(Intolerant):
    on_policy = True


class RarelyFetching(Actor):
    """As Acme's actors are, which take one environment each."""

    batched = False
    calls = 0

    def update(self, wait=False):
        if self.calls % 50 == 0:
            super().update()
        self.calls += 1


class OldFashioned(HandBuilt):
    def make_actor(self, random_key, policy, environment_spec, variable_source=None, adder=None):
        return RarelyFetching(random_key, policy, environment_spec, variable_source, adder)

    def make_dataset_iterator(self, replay_client):
        yield from super().make_dataset_iterator(replay_client)


def hand_built(cls, steps=600):
    return acmekit.Experiment(cls(IMPALAConfig(**SMALL, **RAW)), Match, steps)


def test_stale_data_reaches_a_builder_that_is_not_declared_on_policy(tmp_path):
    with pytest.raises(RunError, match="NaN"):
        train(hand_built(Intolerant), tmp_path, num_envs=4, replay="memory")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("cls", [HandBuilt, OldFashioned])
def test_no_stale_data_reaches_an_on_policy_builder_and_late_items_are_counted(cls, engine, tmp_path, capsys):
    result = train(hand_built(cls), tmp_path, num_envs=4, replay=engine)
    report = result.on_policy
    assert report["fresh_items"] == 6 * report["rollouts"] == 6 * result.learner_steps > 100
    assert report["dropped_items"] > 0
    assert "learned from came from the current weights" in capsys.readouterr().err


@pytest.mark.long
def test_no_stale_data_comes_from_three_actors(tmp_path):
    result = train(hand_built(HandBuilt, 3000), tmp_path, launcher="processes", num_actors=3, num_envs=3)
    assert result.on_policy["rollouts"] == result.learner_steps > 50


class TwoEpochs(IMPALABuilder):
    on_policy = True

    def make_dataset_iterator(self, replay_client):
        for rollout in super().make_dataset_iterator(replay_client):
            yield from (rollout, rollout)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_dataset_may_go_over_a_rollout_several_times_before_the_actors_go_on(engine, tmp_path):
    result = train(hand_built(TwoEpochs), tmp_path, num_envs=6, replay=engine)
    assert result.learner_steps == 2 * result.on_policy["rollouts"] > 50
    assert result.on_policy["dropped_items"] == 0


class Auxiliary(SecondTableBuilder):
    def wrap_learner(self, learner, second_iterator, networks):
        class Reading(LearnerWrapper):
            def step(self):
                next(second_iterator)
                super().step()

        return Reading(learner)


@pytest.mark.parametrize("engine", ENGINES)
def test_actors_go_on_with_the_same_weights_while_a_second_table_fills(engine, tmp_path):
    inner = hand_built(HandBuilt).builder
    builder = Auxiliary(inner, share_iterator=False, rate_limiter=lambda: replay.rate_limiters.MinSize(30))
    assert train(acmekit.Experiment(builder, Match, 400), tmp_path, num_envs=6, replay=engine).learner_steps > 15
    with pytest.raises(UsageError, match="older items cannot be mixed"):
        SecondTableBuilder(inner)


class Prefetching(HandBuilt):
    def make_dataset_iterator(self, replay_client):
        return map(copy.copy, replay.Prefetcher(super().make_dataset_iterator(replay_client)))


class OneBehind(HandBuilt):
    def make_dataset_iterator(self, replay_client):
        return (earlier for earlier, _ in itertools.pairwise(super().make_dataset_iterator(replay_client)))


class WholeEpisodes(HandBuilt):
    def make_adder(self, replay_client, environment_spec=None, policy=None):
        return EpisodeAdder(replay_client, 5)


class NoQueue(DQNBuilder):
    on_policy = True


@pytest.mark.parametrize(
    ("builder", "options", "message"),
    [
        (NoQueue(), {}, "table 'priority_table' is no queue"),
        (hand_built(Prefetching).builder, {}, "before the last has been learned from"),
        (hand_built(OneBehind).builder, {}, "before the last has been learned from"),
        (hand_built(WholeEpisodes).builder, {}, "Give --num-envs 1"),
        (PPOBuilder(), {"launcher": "processes", "lockstep": True}, "Leave out lockstep"),
        (PPOBuilder(PPOConfig(variable_update_period=5)), {}, "Leave out variable_update_period"),
        (PPOBuilder(PPOConfig(recurrent=True, unroll_length=20)), {}, "no multiple of sequence_length"),
    ],
)
def test_what_cannot_be_on_policy_is_refused(builder, options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        train(acmekit.Experiment(builder, Match, 200), tmp_path, replay="memory", **options)


@pytest.mark.parametrize(("num_envs", "unrolls"), [(1, 4), pytest.param(3, 6, marks=pytest.mark.long), (9, 9)])
def test_ppo_learns_from_every_step_with_any_number_of_environments(num_envs, unrolls, tmp_path):
    config = PPOConfig(hidden_sizes=(8,), unroll_length=4, num_unrolls=4, num_epochs=2, batch_size=8)
    steps = 3 * unrolls * 4
    result = train(acmekit.Experiment(PPOBuilder(config), Match, steps), tmp_path, num_envs=num_envs, replay="memory")
    assert result.on_policy == {"rollouts": 3, "fresh_items": 3 * unrolls, "dropped_items": 0}
    assert (result.actor_steps, result.learner_steps) == (steps, 3 * 2 * (unrolls * 4 // 8))


def test_ppo_learns_from_every_step_of_a_vector_environment(tmp_path):
    config = PPOConfig(hidden_sizes=(8,), unroll_length=4, num_unrolls=4, num_epochs=2, batch_size=8)
    nine = acmekit.Experiment(PPOBuilder(config), lambda: gymnasium.vector.SyncVectorEnv([Match] * 9), 100)
    report = train(nine, tmp_path, replay="memory").on_policy
    assert (report["fresh_items"], report["dropped_items"]) == (9 * report["rollouts"], 0)


@pytest.mark.long
@pytest.mark.stack
def test_ppo_learns_with_two_actors_and_no_lag(tmp_path):
    """Each stack takes one launcher: Launchpad on 3.10, local processes on 3.11, and Ray on 3.13."""
    launcher = "processes" if replay.has_reverb() and not HAS_LAUNCHPAD else LAUNCHERS[1]
    agent, config, _, _ = CASES["ppo"]
    feed_forward = experiment(agent, config | {"recurrent": False}, Match, 5000)
    result = train(feed_forward, tmp_path, launcher=launcher, num_actors=2, num_envs=4, eval_episodes=20)
    assert share_of_the_gap(result.eval_return, Match) > 0.9
    assert {float(row["policy_lag"]) for row in rows(tmp_path, "learner")} == {0}
    assert result.on_policy["fresh_items"] * config["unroll_length"] > 4500


@pytest.mark.long
def test_a_run_goes_on_without_lag_after_an_actor_is_killed_and_after_a_resume(tmp_path, capsys):
    flags = ["--launcher", "processes", "--num-actors", 2, "--unroll-length", 8, "--eval-every", 0]

    def rollouts():
        return (read(tmp_path, "status").get("on_policy") or {}).get("rollouts", 0)

    with started("train", "ppo", MATCH, "--out", tmp_path, "--steps", 10**9, *flags) as process:
        wait_until(lambda: rollouts() > 5 and len(read(tmp_path, "status")["actors"]) == 2)
        killed = kill(tmp_path, "actor_1")
        wait_until(lambda: pid_of(tmp_path, "actor_1") not in (None, killed))
        so_far = rollouts()
        wait_until(lambda: rollouts() > so_far + 20)
        process.terminate()
        process.communicate(timeout=120)
    before = read(tmp_path, "summary")
    assert main(["resume", str(tmp_path), "--launcher", "single", "--steps", str(before["actor_steps"] + 640)]) == 0
    assert {float(row["policy_lag"]) for row in rows(tmp_path, "learner")} == {0}
    capsys.readouterr()
    assert main(["status", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["on_policy"]["rollouts"] == 10


@pytest.mark.long
def test_one_seed_gives_ppo_one_result(tmp_path):
    config = PPOConfig(hidden_sizes=(8,), unroll_length=4, num_unrolls=4, num_epochs=2, batch_size=8)
    losses = []
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        seeded = dataclasses.replace(acmekit.Experiment(PPOBuilder(config), Match, 160), seed=seed)
        train(seeded, tmp_path / name, num_envs=1, replay="memory", eval_episodes=0)
        losses.append(rows(tmp_path / name, "learner")[-1]["loss"])
    assert losses[0] == losses[1] != losses[2]
