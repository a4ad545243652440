"""Which runs a report counts as seeds of one experiment."""

import dataclasses
import functools
import json

import gymnasium
import pytest
from helpers import read, tiny

from acmekit import UsageError
from acmekit.builders import DQNBuilder, SecondTableBuilder
from acmekit.cli import main
from acmekit.config import recording
from acmekit.launch.runner import prepare
from acmekit.reports import find_runs, group_runs
from acmekit.runs.record import Change
from acmekit.testing import Corridor, Match


def record(out, experiment, seed=0, changes=(), **options):
    """Writes the config that training would."""
    context = prepare(dataclasses.replace(experiment, seed=seed), out, False, {"replay": "memory"} | options)
    out.mkdir()
    described = recording.describe(context.experiment, context.options, context.spaces, context.directory)
    context.directory.write("config", dataclasses.replace(described, changes=changes).to_json())


def groups_in(folder, *group_by):
    sections = group_runs(find_runs([folder]), group_by)
    return {group.label: sorted(run.path.name for run in group.counted) for each in sections.values() for group in each}


def with_networks(factory):
    return dataclasses.replace(tiny(), network_factory=factory)


def with_loss(scale):
    class Scaled(DQNBuilder):
        def make_loss(self, networks, environment_spec):
            return scale

    return tiny(steps=2000, builder=Scaled())


@pytest.mark.parametrize(
    "make",
    [
        lambda size: tiny(lambda: gymnasium.make("CartPole-v1", max_episode_steps=size)),
        lambda size: tiny(functools.partial(Corridor, size)),
        lambda size: with_networks((lambda spec: "narrow") if size == 2 else (lambda spec: "wide")),
        lambda size: dataclasses.replace(tiny(), eval_environment_factory=lambda: size and Match()),
        lambda size: tiny(steps=2000, builder=SecondTableBuilder(DQNBuilder(), max_size=size)),
        with_loss,
    ],
)
def test_seeds_pool_and_other_code_does_not(make, tmp_path):
    for name, size, seed in [("a0", 2, 0), ("a1", 2, 1), ("b0", 3, 0), ("b2", 3, 2)]:
        record(tmp_path / name, make(size), seed)
    assert sorted(groups_in(tmp_path).values()) == [["a0", "a1"], ["b0", "b2"]]


def rewrite_builder(run, **entries):
    config = read(run, "config")
    config["builder"] |= entries
    (run / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("older", [None, "3.11:46af4840b4f3a604", "syntax-3.9:46af4840b4f3a604"])
def test_a_seed_of_another_version_pools_if_its_file_is_the_same(older, tmp_path):
    for seed in range(3):
        record(tmp_path / str(seed), with_loss(2), seed)
    rewrite_builder(tmp_path / "1", fingerprint=older)
    edited = read(tmp_path / "2", "config")["builder"]["source"] | {"sha256": "edited"}
    rewrite_builder(tmp_path / "2", fingerprint=older and older.replace("46", "00"), source=edited)
    assert sorted(groups_in(tmp_path).values()) == [["0", "1"], ["2"]]


def test_a_seed_of_another_version_that_fits_two_experiments_joins_neither(tmp_path):
    for seed, scale in enumerate([2, 3, 2]):
        record(tmp_path / str(seed), with_loss(scale), seed)
    rewrite_builder(tmp_path / "2", fingerprint="3.11:46af4840b4f3a604")
    assert sorted(groups_in(tmp_path).values()) == [["0"], ["1"], ["2"]]


def test_environments_built_by_lambdas_have_their_own_sections(tmp_path):
    record(tmp_path / "a", tiny(lambda: gymnasium.make("CartPole-v1")))
    record(tmp_path / "b", tiny(lambda: gymnasium.make("Acrobot-v1")))
    assert list(group_runs(find_runs([tmp_path]))) == ["Acrobot-v1", "CartPole-v1"]


def test_a_run_that_changed_on_the_way_is_no_seed_of_one_that_did_not(tmp_path):
    record(tmp_path / "a", tiny(), 0)
    record(tmp_path / "b", tiny(), 1, [Change(50, "comments.py", "one hash", "another")])
    record(tmp_path / "c", tiny(), 2, [Change(50, "discount", 0.5, 0.99)])
    assert groups_in(tmp_path) == {"DQN changes=None": ["a", "b"], "DQN changes=discount was 0.5 until step 50": ["c"]}


def test_a_name_and_group_by_override_and_count_one_seed_of_each_setting(tmp_path, caplog):
    record(tmp_path / "a", tiny(n_step=1), name="mine")
    record(tmp_path / "b", tiny(n_step=2), name="mine")
    record(tmp_path / "c", tiny(n_step=2), 1)
    assert groups_in(tmp_path) == {"DQN": ["c"], "mine": ["a", "b"]} and "differ in n_step" in caplog.text
    assert groups_in(tmp_path, "agent") == {"agent=DQN": ["a", "b", "c"]}
    assert groups_in(tmp_path, "n-step") == {"n_step=1": ["a"], "n_step=2": ["b", "c"]}
    with pytest.raises(UsageError, match="Did you mean n_step"):
        groups_in(tmp_path, "nstep")
    assert main(["report", str(tmp_path), "--out", str(tmp_path / "r.html"), "--group-by", "agent,name"]) == 0
    assert "agent=DQN name=mine" in (tmp_path / "r.html").read_text()
