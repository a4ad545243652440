"""Whole runs in one process: what they write, how they resume, and how they fail."""

import dataclasses
import os
import re
import signal
import sys
import threading
import time

import acme
import gymnasium
import jax
import numpy as np
import pytest
import safetensors.numpy
from gymnasium import spaces
from helpers import TINY, Sampled, needs_reverb, read, rows, started, tiny, train, wait_until

import acmekit
from acmekit import Interrupted, RunError, UsageError, builders
from acmekit.actors import Actor
from acmekit.builders import DQNBuilder, DQNConfig
from acmekit.runs import RunDirectory
from acmekit.testing import Match, Reach, Recall

ON_REVERB = [pytest.mark.stack, needs_reverb]


class Faulty(gymnasium.Wrapper):
    """`Match`, with something else happening in its 100th step."""

    def __init__(self, fault):
        super().__init__(Match())
        self._fault, self._steps = fault, 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self._steps += 1
        return observation, (self._fault() or reward) if self._steps == 100 else reward, *rest


def learner_state(out):
    return safetensors.numpy.load(RunDirectory(out).checkpoints.latest().contents["learner.safetensors"])


@pytest.mark.parametrize("engine", ["memory", pytest.param("reverb", marks=ON_REVERB)])
def test_a_run_writes_its_summary_metrics_and_best_policy(engine, tmp_path):
    loggers, seeds = {}, []

    def environment(seed):
        seeds.append(seed)
        return Sampled(spaces.Discrete(4), spaces.Discrete(4))

    def logger(label, steps_key=None, instance=None):
        return loggers.setdefault(label, acme.utils.loggers.InMemoryLogger())

    experiment = acmekit.Experiment(DQNBuilder(DQNConfig(**TINY)), environment, 400, logger_factory=logger)
    result = train(experiment, tmp_path, eval_every=100, num_envs=2, replay=engine)
    assert dict(result) == read(tmp_path, "summary") and (result.status, result.actor_steps) == ("finished", 400)
    assert result.learner_steps == pytest.approx((400 - 32) * 4 / 16, abs=2)
    evaluations = rows(tmp_path, "evaluator")
    assert [row["actor_steps"] for row in evaluations] == ["100", "200", "300", "400"]
    assert evaluations[0]["is_success"] == rows(tmp_path, "episodes")[0]["is_success"] == "1.0"
    assert RunDirectory(tmp_path).best.latest().progress["eval_return"] == max(
        float(row["return_mean"]) for row in evaluations
    )
    assert loggers["learner"].data[-1]["learner_steps"] == result.learner_steps and len(loggers["evaluator"].data) == 4
    assert len(set(seeds)) == len(seeds) == 4
    with pytest.raises(UsageError, match="already holds a run"):
        train(experiment, tmp_path)


@pytest.mark.parametrize(
    ("agent", "task"),
    [
        ("SAC", Reach),
        pytest.param("R2D2", Recall, marks=pytest.mark.long),
    ],
)
def test_resume_restores_every_leaf_and_refills_replay_before_learning(agent, task, tmp_path, capfd):
    config = {"hidden_sizes": (8,), "batch_size": 8} | (
        {} if agent == "IMPALA" else {"min_replay_size": 16, "samples_per_insert": 4}
    )
    builder = getattr(builders, f"{agent}Builder")(getattr(builders, f"{agent}Config")(**config))
    first = train(tiny(task, 300, builder), tmp_path, num_envs=1, eval_episodes=0)
    saved = learner_state(tmp_path)
    second = train(tiny(task, 305, builder), tmp_path, resume=True, num_envs=1, eval_episodes=0)
    assert (second.actor_steps, second.learner_steps) == (305, first.learner_steps) and first.learner_steps > 0
    jax.tree.map(np.testing.assert_array_equal, learner_state(tmp_path), saved)
    assert "resuming at step 300" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("engine", "packed"),
    [
        ("memory", False),
        pytest.param("reverb", False, marks=[pytest.mark.long, *ON_REVERB]),
        pytest.param("reverb", True, marks=[pytest.mark.long, *ON_REVERB]),
    ],
)
def test_a_replay_snapshot_continues_and_changed_table_settings_are_refused(engine, packed, tmp_path):
    train(tiny(), tmp_path, save_replay=True, pack_replay=packed, replay=engine)
    before = read(tmp_path, "summary"), read(tmp_path, "config")
    with pytest.raises(UsageError, match="max_size is 100000, not 500"):
        train(tiny(steps=300, max_replay_size=500), tmp_path, resume=True, replay=engine)
    assert (read(tmp_path, "summary"), read(tmp_path, "config")) == before
    result = train(tiny(steps=300), tmp_path, resume=True, replay=engine)
    assert result.tables["priority_table"]["size"] == 300
    assert result.learner_steps == pytest.approx((300 - 32) * 4 / 16, abs=8)
    assert train(tiny(steps=300), tmp_path, resume=True) == result


def test_init_from_takes_the_weights_and_nothing_else(tmp_path):
    train(tiny(), tmp_path / "a")
    assert train(tiny(steps=5), tmp_path / "b", init_from=str(tmp_path / "a")).learner_steps == 0
    old, new = learner_state(tmp_path / "a"), learner_state(tmp_path / "b")
    assert all((new[name] == old[name]).all() for name in old if "online" in name)
    assert not any(new[name].any() for name in old if name.startswith("optimizers") or name.endswith("updates"))


@pytest.mark.parametrize(
    ("reward", "message"),
    [(np.nan, "at step 100 the environment's reward is NaN"), (3e38, r"at learner step \d+ the loss is")],
)
def test_a_nan_fails_the_run_and_leaves_a_good_checkpoint(reward, message, tmp_path):
    with pytest.raises(RunError, match=message):
        train(tiny(lambda: Faulty(lambda: reward), 2000, huber_loss_parameter=1e30), tmp_path, checkpoint_every=50)
    assert read(tmp_path, "summary")["status"] == "failed"
    assert all(np.isfinite(leaf).all() for leaf in learner_state(tmp_path).values())


@pytest.mark.parametrize(
    ("number", "engine"),
    [(signal.SIGINT, "memory"), (signal.SIGTERM, "memory"), pytest.param(signal.SIGINT, "reverb", marks=ON_REVERB)],
)
def test_a_signal_saves_stops_and_gives_the_handlers_back(number, engine, tmp_path):
    assert threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(number)
    with pytest.raises(Interrupted) as raised:
        train(tiny(lambda: Faulty(lambda: os.kill(os.getpid(), number)), 10**6), tmp_path, replay=engine)
    assert raised.value.code == 128 + number and read(tmp_path, "summary")["status"] == "stopped"
    assert RunDirectory(tmp_path).checkpoints.latest().progress["actor_steps"] == 100
    assert signal.getsignal(number) is handler


@pytest.mark.long
def test_an_environment_that_hangs_is_reported_and_a_signal_still_saves(tmp_path):
    def hang():
        log = tmp_path / "logs/run.log"
        earlier = len(log.read_text())  # Compiling may have been reported too.
        wait_until(lambda: re.search("is stepping its environments; .*, where table", log.read_text()[earlier:]))
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(1000)

    with pytest.raises(Interrupted):
        train(tiny(lambda: Faulty(hang), 10**6), tmp_path, stall_seconds=1)
    assert RunDirectory(tmp_path).checkpoints.latest().progress["actor_steps"] == 99


@pytest.mark.long
def test_one_process_imports_no_other_launcher_and_no_control_plane(tmp_path):
    program = (
        "import sys, acmekit, helpers; helpers.train(helpers.tiny(steps=1), sys.argv[1], eval_episodes=0);"
        "print(*sorted(name for name in sys.modules if name.startswith('acmekit.launch.')))"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with started(tmp_path, program=["-c", program], env=environment) as process:
        output, errors = process.communicate(timeout=170)
    modules = {name.removeprefix("acmekit.launch.") for name in output.split()}
    assert "runner" in modules, errors
    assert not modules & {"control", "nodes", "supervisor", "processes", "launchpad", "ray", "manual"}


def test_max_hours_stops_and_an_endless_episode_is_cut_off(tmp_path):
    result = train(tiny(steps=10**9), tmp_path / "a", max_hours=1e-9)
    assert result.status == "stopped" and result.actor_steps > 0
    train(
        tiny(lambda: Sampled(spaces.Discrete(4), spaces.Discrete(4), length=-1), 50), tmp_path / "b", eval_max_steps=7
    )
    assert rows(tmp_path / "b", "evaluator")[0]["episode_length"] == "7.0"


def test_an_override_of_a_one_environment_method_is_never_bypassed(tmp_path):
    seen = []

    class Watching(Actor):
        batched = False

        def observe(self, action, next_timestep):
            seen.append(self)
            super().observe(action, next_timestep)

    class WithActor(DQNBuilder):
        def make_actor(self, random_key, policy, environment_spec, variable_source=None, adder=None):
            return Watching(random_key, policy, environment_spec, variable_source, adder)

    result = train(tiny(steps=90, builder=WithActor(DQNConfig(**TINY))), tmp_path, num_envs=3, eval_episodes=0)
    assert len(seen) == result.tables["priority_table"]["inserts"] == 90 and len(set(seen)) == 3


def test_an_undeclared_extra_is_named_and_leaves_no_run(tmp_path):
    class WithExtra(DQNBuilder):
        def make_policy(self, networks, environment_spec, evaluation=False):
            inner = super().make_policy(networks, environment_spec, evaluation)
            return type(inner)(lambda *arguments: inner.step(*arguments)._replace(extras={"mood": arguments[2].rank}))

    with pytest.raises(UsageError, match="extra 'mood'"):
        train(tiny(builder=WithExtra(DQNConfig(**TINY))), tmp_path / "run", checkpoint_minutes=1e-9)
    assert not (tmp_path / "run").exists()


def test_a_factory_that_cannot_be_pickled_is_named_before_anything_starts(tmp_path):
    lock = threading.Lock()
    with pytest.raises(UsageError, match="environment_factory cannot be pickled"):
        train(tiny(lambda: lock and Match()), tmp_path / "run", launcher="processes")
    assert not (tmp_path / "run").exists()


def test_what_would_spoil_a_run_or_the_users_files_is_refused_at_the_start(tmp_path):
    shared, out = Match(), tmp_path / "run"
    with pytest.raises(UsageError, match="same object twice"):
        train(tiny(lambda seed: shared), out)
    with pytest.raises(UsageError, match="the evaluation environment does not match"):
        train(dataclasses.replace(tiny(), eval_environment_factory=Recall), out)
    assert not out.exists()
    (tmp_path / "metrics").mkdir()
    with pytest.raises(UsageError, match="has metrics, which a run would overwrite"):
        train(tiny(), tmp_path)


def test_a_declared_extra_reaches_the_loss_even_as_a_bare_array(tmp_path):
    class WithExtra(DQNBuilder):
        def make_policy(self, networks, environment_spec, evaluation=False):
            inner = super().make_policy(networks, environment_spec, evaluation)

            def step(params, state, inputs, key):
                return inner.step(params, state, inputs, key)._replace(extras=inputs.observation)

            return dataclasses.replace(inner, step=step, extras_spec=environment_spec.observations)

        def make_loss(self, networks, environment_spec):
            inner = super().make_loss(networks, environment_spec)
            return lambda weights, batch, key: inner(weights, batch, key)._replace(
                metrics={"same": batch.data.extras == batch.data.observation}
            )

    train(tiny(builder=WithExtra(DQNConfig(**TINY))), tmp_path, num_envs=2, eval_episodes=0)
    assert rows(tmp_path, "learner")[-1]["same"] == "1.0"
