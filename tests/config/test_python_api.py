"""What a notebook uses: overwriting, results, kept checkpoints and callbacks."""

import dataclasses
import json
import pickle
import shutil

import jax
import numpy as np
import pandas
import pytest
from helpers import FIXTURES, MATCH, TINY, read, rows, tiny, train

import acmekit
from acmekit import Experiment, UsageError
from acmekit.builders import DQNBuilder, DQNConfig
from acmekit.cli import main
from acmekit.config import recording
from acmekit.runs import Checkpoints, RunDirectory
from acmekit.testing import Corridor

MEMORY = {"replay": "memory", "progress": False}


def files_in(folder):
    paths = [path for path in folder.rglob("*") if path.is_file() and path.name not in (".lock", "owner.json")]
    return {path: path.read_bytes() for path in paths}


def same_weights(first, second):
    return jax.tree.all(jax.tree.map(np.array_equal, first, second))


def test_dir_shows_the_public_names_and_no_others():
    assert set(acmekit.__all__) < set(dir(acmekit)) and not {"importlib", "Any"} & set(dir(acmekit))
    assert all(getattr(acmekit, name) for name in dir(acmekit))


def test_overwriting_repeats_a_run_keeps_other_files_and_leaves_earlier_results_true(tmp_path):
    first = train(tiny(), tmp_path, overwrite=True, **MEMORY)
    weights = acmekit.load_policy(tmp_path).params
    for name in ("notes.txt", "logs/slurm-1.log", "code/a.py", "nodes/b.py", "metrics/c.ipynb", "checkpoints/d.pkl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    other = train(tiny(Corridor, steps=60), tmp_path, overwrite=True, **MEMORY)
    assert set(other.metrics["episodes"]["episode_length"]) == {6} and other.checkpoints == [60]
    assert set(first.metrics["episodes"]["episode_length"]) == {5} and first.checkpoints == [200]

    train(tiny(), tmp_path, overwrite=True, **MEMORY)
    assert same_weights(acmekit.load_policy(tmp_path).params, weights)
    assert sum(content == b"mine" for content in files_in(tmp_path).values()) == 6
    assert len(list(tmp_path.glob("tensorboard/*"))) == 1 and not list(tmp_path.rglob(".overwritten-runs"))


class NoTables(DQNBuilder):
    def make_replay_tables(self, environment_spec, policy=None):
        return None


class Mistyped(DQNBuilder):
    def __init__(self):
        super().__init__(DQNConfig(**TINY))

    def make_loss(self, networks, environment_spec):
        return lambda parameters, batch, key: batch.data.obs


@pytest.mark.parametrize(
    ("experiment", "options", "message"),
    [
        (
            tiny(builder=NoTables(DQNConfig(**TINY))),
            {},
            "must return a list",
        ),  # This is found only once the run has begun.
        (tiny(builder=Mistyped()), {}, "no attribute 'obs'"),  # This fails in its first update.
        (tiny(), {"resume": True}, "Give only one"),
        (tiny(), {"init_from": "."}, "starts from"),
        (tiny(), {"launcher": "manual"}, "acmekit serve"),
        (tiny(), {"num_envs": 0}, "at least 1"),
    ],
)
def test_a_run_that_ends_before_its_first_update_overwrites_nothing(
    experiment, options, message, tmp_path, monkeypatch
):
    shutil.copytree(FIXTURES / "dqn", tmp_path / "run")
    monkeypatch.chdir(tmp_path / "run")
    shutil.move("checkpoints", "../scratch")
    (tmp_path / "run/checkpoints").symlink_to("../scratch")
    before = files_in(tmp_path)
    with pytest.raises((UsageError, AttributeError), match=message):
        train(experiment, ".", overwrite=True, **MEMORY, **options)
    assert files_in(tmp_path) == before and acmekit.load_result(".").checkpoints


@pytest.mark.parametrize("name", ["config.json", "checkpoints/model.pt"])
def test_another_programs_files_are_not_overwritten(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"layers": 3}')
    with pytest.raises(UsageError, match="another --out"):
        train(tiny(), tmp_path, overwrite=True)
    assert (tmp_path / name).read_text() == '{"layers": 3}'


def test_a_result_has_each_table_by_column_and_prints_as_a_summary(tmp_path):
    result = pickle.loads(pickle.dumps(acmekit.load_result(FIXTURES / "dqn")))
    for name, table in result.metrics.items():
        expected = pandas.read_csv(FIXTURES / f"dqn/metrics/{name}.csv", float_precision="round_trip")
        pandas.testing.assert_frame_equal(pandas.DataFrame(table), expected, check_dtype=False)
    assert result.metrics["episodes"]["actor_steps"].dtype == np.int64
    assert repr(result).startswith(f"finished at {result.actor_steps:,} steps") and "metrics: episodes, " in str(result)
    assert json.loads(json.dumps(dict(result))).keys() == dataclasses.asdict(result).keys()

    shutil.copytree(FIXTURES / "dqn", tmp_path / "going", ignore=shutil.ignore_patterns("summary.json"))
    assert acmekit.load_result(tmp_path / "going").status == "unfinished"


def test_interim_checkpoints_displace_no_others_and_go_once_two_are_newer(tmp_path):
    checkpoints = Checkpoints(tmp_path, keep=3)
    kept = []
    for step, kind in enumerate("LiiiLiLiiL"):
        checkpoints.save({"actor_steps": step}, {}, is_interim=kind == "i")
        kept.append([counts.actor_steps for counts in checkpoints.counts().values()])
    assert (kept[3], kept[8], kept[9]) == ([0, 2, 3], [0, 4, 6, 7, 8], [4, 6, 8, 9])


def test_callbacks_and_kept_checkpoints_have_the_weights_of_their_step_and_change_nothing(tmp_path, caplog, capsys):
    states = []

    def watch(state):
        states.append(state)
        state.log({"twice": 2 * state.step})

    options = {"checkpoint_every": 50, "keep_checkpoints": 3, "callback_every": 50, "eval_every": 100}
    result = train(tiny(), tmp_path / "a", callbacks=watch, **options, **MEMORY)
    assert [(state.step, bool(state.evaluation)) for state in states] == [(50, 0), (100, 1), (150, 0), (200, 1)]
    assert result.checkpoints == [100, 150, 200] and list(result.metrics["callbacks"]["twice"]) == [100, 200, 300, 400]
    assert states[-1].evaluation["return_mean"] == result.eval_return
    assert states[-1].metrics["learner"]["loss"] == result.metrics["learner"]["loss"][-1]
    for asked, state in [(120, states[1]), (125, states[2]), (10**9, states[3])]:
        policy = acmekit.load_policy(tmp_path / "a", step=asked)
        assert policy.step == state.step and same_weights(policy.params, state.params)
    assert not same_weights(states[1].params, states[2].params) and "earliest" not in caplog.text
    assert acmekit.load_policy(tmp_path / "a", step=50).step == 100 and "earliest kept checkpoint" in caplog.text

    train(tiny(), tmp_path / "b", **MEMORY)
    assert same_weights(acmekit.load_policy(tmp_path / "b").params, states[-1].params)

    (tmp_path / "a/checkpoints/000003/policy.safetensors").write_bytes(b"torn")
    assert main(["eval", str(tmp_path / "a"), "--step", "140", "--episodes", "1"]) == 0
    printed = capsys.readouterr()
    assert "weights of step 100" in printed.out and "is damaged" in printed.err
    assert main(["eval", str(tmp_path / "a"), "--step", "140", "--best"]) == 2


@pytest.mark.parametrize(
    ("agent", "launcher"),
    [
        ("dqn", "single"),
        pytest.param("ppo", "single", marks=pytest.mark.long),
        pytest.param("dqn", "processes", marks=pytest.mark.long),
    ],
)
def test_a_callback_stops_the_run(agent, launcher, tmp_path, capsys):
    settings = TINY if agent == "dqn" else {"unroll_length": 8, "hidden_sizes": (16,)}
    experiment = Experiment.from_preset(
        agent, MATCH, steps=10**6, callbacks=lambda state: state.step >= 300, **settings
    )
    options = {"launcher": launcher, "callback_every": 100, "eval_every": 70}
    result = train(experiment, tmp_path, callbacks=lambda state: state.log({"at": state.step}), **options, **MEMORY)
    assert list(result.metrics["callbacks"]["at"]) == list(result.metrics["callbacks"]["actor_steps"])
    assert result.status == "finished" and result.stopped_early and 300 <= result.actor_steps < 10_000
    assert ("on copies" in capsys.readouterr().err) == (launcher == "processes")


def test_a_fast_run_logs_by_its_steps(tmp_path):
    train(tiny(steps=400), tmp_path, log_every=20, **MEMORY)
    for table in ("learner", "replay"):
        steps = [int(row["actor_steps"]) for row in rows(tmp_path, table)]
        assert steps[-1] == 400 and max(np.diff(steps[1:])) <= 30
    assert read(tmp_path, "config")["options"]["log_every"] == 20


def test_an_experiment_that_is_not_the_runs_gets_a_warning(tmp_path, caplog):
    limit = "gymnasium.wrappers:TimeLimit(max_episode_steps=2)"
    experiment = dataclasses.replace(tiny(steps=60), wrappers=limit)
    result = train(experiment, tmp_path, **MEMORY)
    assert acmekit.evaluate(result, experiment, episodes=1)["episode_length"] == 2 and not caplog.text
    assert acmekit.evaluate(result, tiny(), episodes=1)["episode_length"] == 5 and "--wrapper ['TimeL" in caplog.text
    acmekit.load_policy(result, dataclasses.replace(tiny(n_step=1), network_factory=DQNBuilder().make_networks))
    assert "with n_step 3, but this experiment has 1" in caplog.text and "with network None" in caplog.text

    wider = recording.as_trained(tiny(hidden_sizes=(32,), n_step=1), RunDirectory(result))
    assert (wider.builder.config.hidden_sizes, wider.builder.config.n_step) == ((16,), 1)
