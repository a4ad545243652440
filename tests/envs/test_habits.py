"""Environments that share generators or simulators, normalise, use Gym's old interface, or fail."""

import contextlib
import random
import sys
import types

import gymnasium
import numpy as np
import pytest
from awkward import Lamps
from gymnasium import spaces, wrappers
from helpers import forks, read, rows, tiny, train, wait_until

import acmekit
from acmekit import RunError, UsageError
from acmekit.envs import adapt, make_batch


def recording(draw, seen):
    """A task that notes what it draws, in one list for each copy."""

    class Drawing(Lamps):
        shared_space = spaces.Discrete(1000)

        def __init__(self):
            super().__init__()
            self.drawn = []
            seen.append(self.drawn)

        def choose(self):
            self.drawn.append(int(draw(self)))
            return self.drawn[-1] % self.action_space.n

        def reset(self, *, seed=None, options=None):  # It forgets to pass the seed on.
            return super().reset()

    return Drawing


@pytest.mark.parametrize(
    "draw",
    [
        lambda task: np.random.randint(1000),
        lambda task: random.randrange(1000),
        lambda task: task.shared_space.sample(),
        lambda task: task.np_random.integers(1000),
    ],
    ids=["numpy", "python", "space", "own"],
)
def test_one_seed_gives_one_stream_which_evaluation_leaves_alone(draw, tmp_path):
    def training_draws(name, seed=0, **options):
        seen = []
        experiment = acmekit.Experiment(tiny().builder, recording(draw, seen), 20, seed=seed)
        train(experiment, tmp_path / name, replay="memory", **options)
        return next(drawn for drawn in seen if len(drawn) > 20)

    before = np.random.get_state()[1].copy()
    first = training_draws("first")
    assert training_draws("evaluated", eval_every=10, eval_episodes=1) == first != training_draws("other", seed=1)
    assert (np.random.get_state()[1] == before).all()


@forks
@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_workers_of_an_asynchronous_vector_have_distinct_seeded_streams():
    class Drawing(gymnasium.Env):
        observation_space, action_space = spaces.Box(0, 1, (6,)), spaces.Discrete(2)

        def __init__(self):
            self.built = [np.random.rand(), random.random()]

        def reset(self, *, seed=None, options=None):
            drawn = [np.random.rand(), random.random(), self.np_random.random(), self.observation_space.sample()[0]]
            return np.float32(self.built + drawn), {}

    def draws(seed):
        batch = make_batch(lambda: gymnasium.vector.AsyncVectorEnv([Drawing] * 2, context="fork"), [seed])
        with contextlib.closing(batch):
            return batch.reset()

    first = draws(10)
    assert (first == draws(10)).all() and np.unique([first, draws(20)]).size == 2 * first.size


def test_a_bsuite_task_whose_loader_takes_no_seed_is_seeded():
    def rewards(seed):
        task = acmekit.make_environment("bsuite/deep_sea_stochastic/0", seed)
        return [task.step(0).reward for _ in range(200)]

    assert rewards(1) == rewards(1) != rewards(2)


class Offset(Lamps):
    """Its first reading is always 500, so a wrapper that has counted anything has a mean near that."""

    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Box(0, 600, self.observation_space.shape)

    def look(self):
        return super().look() + 500

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 20.0, *rest


class Telling(gymnasium.Wrapper):
    def step(self, action):
        *result, info = super().step(action)
        return *result, info | {"count": self.get_wrapper_attr("obs_rms").count}


def normalised():
    return Telling(wrappers.NormalizeObservation(wrappers.NormalizeReward(wrappers.RecordEpisodeStatistics(Offset()))))


def test_normalisers_reach_evaluation_checkpoints_and_loaded_policies_and_returns_are_true(tmp_path):
    assert train(tiny(normalised, 20), tmp_path, replay="memory").eval_return == 100
    assert {row["episode_return"] for row in rows(tmp_path, "episodes")} == {"100.0"}
    counted = float(rows(tmp_path, "evaluator")[0]["count"])
    assert counted > 20

    train(tiny(normalised, 40), tmp_path, resume=True, eval_max_steps=3)
    last = rows(tmp_path, "evaluator")[-1]
    assert float(last["count"] or 0) == 0 and float(last["return_mean"]) == 60  # Cut off, so it has no final info.
    environment = normalised()
    acmekit.load_policy(tmp_path, best=False).restore_normalisers(environment)
    statistics = environment.get_wrapper_attr("obs_rms")
    count = statistics.count
    assert count > counted + 20 and np.abs(environment.reset()[0]).max() < 5 and statistics.count == count


@pytest.mark.long
def test_an_actors_normalisers_reach_the_other_processes(tmp_path):
    train(tiny(normalised, 100), tmp_path, launcher="processes")
    assert float(rows(tmp_path, "evaluator")[-1]["count"]) > 100


def starts_once():
    class Simulator(Lamps):
        started = False

        def __init__(self):
            super().__init__()
            if Simulator.started:
                raise RuntimeError("the port is taken")
            Simulator.started = True

    return Simulator


def test_a_simulator_that_starts_once_is_refused_before_training_with_the_flag_that_helps(tmp_path):
    with pytest.raises(UsageError, match=r"(?s)the port is taken.*--share-environment"):
        train(tiny(starts_once()), tmp_path / "run")
    with pytest.raises(UsageError, match=r"(?s)the port is taken.*--num-envs 1"):
        train(tiny(starts_once()), tmp_path / "run", num_envs=2)
    assert not (tmp_path / "run").exists()
    assert train(tiny(starts_once(), 10), tmp_path / "run", replay="memory", eval_episodes=0).actor_steps == 10


def test_a_shared_environment_is_evaluated_between_whole_episodes(tmp_path):
    train(tiny(starts_once(), 50), tmp_path, replay="memory", share_environment=True, eval_every=13)
    assert [row["actor_steps"] for row in rows(tmp_path, "evaluator")] == ["15", "30", "40", "50"]
    assert [row["episode_length"] for row in rows(tmp_path, "episodes")] == ["5"] * 10
    assert read(tmp_path, "summary")["tables"]["priority_table"]["inserts"] == 50


def test_a_shared_environment_that_never_ends_is_evaluated_all_the_same(tmp_path):
    endless = type("Endless", (starts_once(),), {"length": None})
    train(tiny(endless, 50), tmp_path, replay="memory", share_environment=True, eval_every=20, eval_max_steps=4)
    assert [row["actor_steps"] for row in rows(tmp_path, "evaluator")] == ["24", "44", "50"]


class Old(Lamps):
    """Its episodes end at a time limit when `limited`, and otherwise terminate."""

    limited = False

    def reset(self):
        return super().reset()[0]

    def step(self, action):
        observation, reward, done, _, _ = super().step(action)
        return observation, reward, done, {"TimeLimit.truncated": True} if done and self.limited else {}


class HalfPorted(Old):
    def reset(self, **arguments):
        return Lamps.reset(self, **arguments)


class Seedless(gymnasium.Wrapper):
    def reset(self):
        return self.env.reset()


class PortedByHand(gymnasium.Wrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset(), {}

    def step(self, action):
        observation, reward, done, info = self.env.step(action)
        return observation, reward, done, False, info


class WithText(HalfPorted):
    """No agent could see its own observations."""

    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Dict(lamps=self.observation_space, name=spaces.Text(4))

    def look(self):
        return {"lamps": super().look(), "name": "lamp"}


def of_the_gym_package():
    """Stands for an environment of `gym`, whose classes are unrelated to Gymnasium's."""
    inner = Old()
    box = type("Box", (types.SimpleNamespace,), {"__module__": "gym.spaces.box"})
    discrete = type("Discrete", (types.SimpleNamespace,), {"__module__": "gym.spaces.discrete"})

    class Env:
        observation_space = box(low=0, high=1, shape=inner.observation_space.shape, dtype=np.float32)
        action_space = discrete(n=inner.action_space.n, dtype=np.int64)
        step = staticmethod(inner.step)

        def seed(self, seed):
            inner.np_random = np.random.default_rng(seed)

        def reset(self):
            return inner.reset()

    class Normalising(Env):  # Gym's wrappers of one environment have `num_envs` too.
        num_envs = 1
        unwrapped = Env()

    return Normalising()


@pytest.mark.parametrize(
    ("factory", "discount"),
    [
        (Old, 0),
        (type("Limited", (Old,), {"limited": True}), 1),
        (lambda: wrappers.TimeLimit(Old(), 5), 0),
        (lambda: wrappers.TimeLimit(HalfPorted(), 5), 0),
        (lambda: wrappers.TimeLimit(Seedless(Lamps()), 5), 0),
        (lambda: wrappers.TimeLimit(PortedByHand(Old()), 5), 0),
        (lambda: wrappers.FlattenObservation(wrappers.FilterObservation(WithText(), ["lamps"])), 0),
        (of_the_gym_package, 0),
    ],
)
def test_the_old_gym_interface_is_seeded_and_bootstraps_at_a_time_limit(factory, discount):
    def episode(seed):
        environment = adapt(factory(), seed)
        return [environment.step(0) for _ in range(6)]

    steps, same, other = ([step.observation.tolist() for step in episode(seed)] for seed in (1, 1, 2))
    assert steps == same != other
    assert episode(1)[-1].last() and episode(1)[-1].discount == discount


@pytest.mark.parametrize("version", ["0.21.0", "0.26.2"])
def test_a_wrapper_of_the_gym_package_gets_the_form_that_its_version_takes(version, monkeypatch):
    class TimeLimit:
        def __init__(self, env):
            self.env = self.unwrapped = env
            self.observation_space, self.action_space, self.reset = env.observation_space, env.action_space, env.reset

        def step(self, action):
            result = self.env.step(action)
            assert len(result) == (5 if version == "0.26.2" else 4)
            return result

    TimeLimit.step.__module__ = "gym.wrappers.time_limit"
    monkeypatch.setitem(sys.modules, "gym", types.SimpleNamespace(__version__=version))
    environment = adapt(TimeLimit(HalfPorted()))
    assert [environment.step(0).last() for _ in range(6)] == [False] * 5 + [True]


def test_the_gym_package_gets_the_integers_that_it_samples():
    assert type(adapt(of_the_gym_package()).spaces.action.decode(np.int32(1))) is int


def test_an_old_environment_bare_inside_a_vector_is_adapted():
    batch = make_batch(lambda: gymnasium.vector.SyncVectorEnv([Old, type("Limited", (Old,), {"limited": True})]), [0])
    batch.reset()
    *_, (step, _, _) = (batch.step(np.zeros(2, np.int32)) for _ in range(5))
    assert step.last.all() and step.discount.tolist() == [0, 1]


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*ERROR")
def test_an_old_environment_in_another_process_is_refused_with_the_cause(tmp_path):
    def vector():
        class Unported(gymnasium.Env):  # Local, so that the new process need not import this file.
            observation_space = action_space = spaces.Discrete(4)

            def reset(self):
                return 0

        return gymnasium.vector.AsyncVectorEnv([Unported], context="spawn")

    with pytest.raises(RunError, match=r"(?s)unexpected keyword argument 'seed'.*SyncVectorEnv"):
        train(tiny(vector), tmp_path, replay="memory", eval_episodes=0)


def test_an_old_observation_that_is_a_pair_is_not_taken_for_one_with_an_info():
    class Paired(gymnasium.Env):
        observation_space = spaces.Tuple([spaces.Discrete(4), spaces.Dict(a=spaces.Discrete(4))])
        action_space = spaces.Discrete(2)

        def reset(self):
            return 3, {"a": 2}

    assert adapt(Paired()).reset().observation == (3, {"a": 2})


@pytest.mark.parametrize(
    ("fail", "kind", "words"),
    [
        (lambda: sys.exit(0), RunError, r"at step 3 the environment called sys.exit\(0\) \(.*test_habits.py, line"),
        (lambda: open("/nowhere/licence"), FileNotFoundError, "licence"),  # noqa: SIM115
        (lambda: (_ for _ in ()).throw(BrokenPipeError(32, "Broken pipe")), BrokenPipeError, "Broken pipe"),
    ],
)
def test_an_environments_failure_keeps_its_own_cause(fail, kind, words, tmp_path):
    class Failing(Lamps):
        def step(self, action):
            return fail() if self.time == 2 else super().step(action)

    with pytest.raises(kind, match=words):
        train(tiny(Failing), tmp_path, replay="memory")
    summary = read(tmp_path, "summary")
    assert summary["status"] == "failed" and "test_habits.py, line" in summary["error"]


def test_a_simulator_that_hangs_before_the_run_begins_is_reported_meanwhile(tmp_path, capsys):
    def factory():
        wait_until(lambda: "the environment is being built or reset" in capsys.readouterr().err, seconds=20)
        return Lamps()

    assert train(tiny(factory, 5), tmp_path, replay="memory", eval_episodes=0, stall_seconds=0.05).actor_steps == 5
