"""A config.json of format 1 reads as the current format, and stays as it is on the disk."""

import dataclasses
import json

import pytest
from helpers import FIXTURES, read

from acmekit import UsageError, make_environment, references
from acmekit.runs import RunDirectory, migrate
from acmekit.runs.record import Aspect, RunRecord


def edited(out, agent="dqn", **entries):
    """The config of a stored run with other entries."""
    (out / "config.json").write_text(json.dumps(read(FIXTURES / agent, "config") | entries))
    return RunRecord.read(RunDirectory(out))


@pytest.mark.parametrize("agent", ["dqn", "r2d2", "sac", "impala", "maddpg"])
def test_settings_that_came_later_are_as_the_run_was_trained(agent, tmp_path):
    config = edited(tmp_path, agent)
    settings = config.builder.config
    assert (settings["normalise_observations"], settings["normalise_rewards"]) == (False, False)
    assert settings["cnn"] == "nature" and not config.options.overlap and config.run_shares == []
    assert read(tmp_path, "config") == read(FIXTURES / agent, "config")
    assert RunRecord.from_json(config.to_json()) == config


def test_options_that_were_left_open_take_todays_form(tmp_path):
    options = edited(tmp_path, options={"pack_replay": None, "save_replay": False}).options
    assert options.pack_replay is False and options.save_replay is None


@pytest.mark.parametrize(("agent", "label"), [("sac", "CrossQ"), ("dqn", "Munchausen"), ("ppo", "PPO")])
def test_recorded_settings_stay_and_name_the_algorithm(agent, label):
    builder = RunRecord.read(RunDirectory(FIXTURES.with_name("format-1-normalising") / agent)).builder
    assert builder.label == label and builder.config["normalise_observations"]


def test_an_agent_of_no_known_family_gains_no_settings(tmp_path):
    builder = {"name": "OwnBuilder", "config": {"batch_size": 8, "tau": 0.1}}
    assert edited(tmp_path, builder=builder).builder.config == builder["config"]


@pytest.mark.parametrize(("shape", "preprocess"), [([210, 160, 3], False), ([4, 84, 84], True)])
def test_a_game_that_was_trained_on_whole_frames_is_not_preprocessed(shape, preprocess, tmp_path):
    spaces = {"observation": {"leaf": {"kind": "Box", "shape": shape, "dtype": "uint8"}}}
    assert edited(tmp_path, spaces=spaces).environment.preprocess is preprocess


def test_an_environments_file_is_compared_only_if_it_is_the_one_that_is_named(tmp_path):
    def recorded(name):
        source = {"file": "tasks/maze.py", "sha256": "a"}
        return edited(tmp_path, environment={"name": name, "source": source})

    for name, is_compared in {"tasks.maze:make": True, "tasks:make": False}.items():
        saved = recorded(name)
        environment = dataclasses.replace(saved.environment, source={"file": "tasks/maze.py", "sha256": "b"})
        now = dataclasses.replace(saved, environment=environment)
        assert bool(saved.differences(now, Aspect.CODE)) is is_compared


@pytest.mark.parametrize("agent", ["dqn", "impala", "maddpg", "ppo", "r2d2", "sac"])
def test_default_networks_are_found_where_they_have_moved(agent, tmp_path):
    record = edited(tmp_path, networks={"reference": f"acmekit.networks.{agent}:make_{agent}_networks"})
    function = references.resolve(record.networks.reference)
    assert function.__name__ == f"make_{agent}_networks"
    assert record.networks.reference == references.reference_to(function)


def test_so_is_make_environment(tmp_path):
    environment = read(FIXTURES / "dqn", "config")["environment"]
    record = edited(tmp_path, environment=environment | {"reference": "acmekit.envs.catalogue:make_environment"})
    assert references.resolve(record.environment.reference) is make_environment


def test_text_in_the_history_and_in_a_snapshots_note_gives_way_to_tags(tmp_path):
    settings = {"env_arg": {"key": "hush"}, "--wrapper": ["Log(key='hush')"], "n_step": 3}
    changes = [{"actor_steps": 1, "name": name, "old": value, "new": value} for name, value in settings.items()]
    history = edited(tmp_path, changes=changes).changes
    note = migrate.snapshot_note({"actor_steps": 1, "settings": settings})
    assert "hush" not in repr((history, note)) and note["settings"] == {each.name: each.new for each in history}


@pytest.mark.parametrize(
    ("entries", "message"),
    [({"format_version": 3}, "Upgrade acmekit"), ({"builder": []}, "is damaged"), ({"format_version": "1"}, "damaged")],
)
def test_a_newer_format_and_a_damaged_file_are_refused(entries, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        edited(tmp_path, **entries)
