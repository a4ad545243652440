"""What a resumed run keeps, and what is refused in order to keep it."""

import dataclasses
import shutil

import pytest
from helpers import FIXTURES, MATCH, TINY, TINY_FLAGS, read, rows, tiny, train

import acmekit
from acmekit import Experiment, UsageError, builders
from acmekit.builders import BCBuilder
from acmekit.cli import main
from acmekit.config import resuming
from acmekit.networks import make_dqn_networks
from acmekit.runs import RunDirectory
from acmekit.runs.record import Change, RunRecord
from acmekit.runs.summary import RunResult

LIMIT = "gymnasium.wrappers:TimeLimit(max_episode_steps=9)"
SAVED = RunRecord.read(RunDirectory(FIXTURES / "dqn"))


def narrow(spec):
    return make_dqn_networks(spec, (4,))


def just_as_narrow(spec):
    return narrow(spec)


def test_a_run_has_work_left_until_it_has_finished_what_is_now_asked():
    longer = dataclasses.replace(SAVED, steps=SAVED.steps + 1)
    higher = dataclasses.replace(SAVED, options=dataclasses.replace(SAVED.options, stop_at_return=1e9))
    finished = RunResult("finished", "single", "memory", actor_steps=SAVED.steps)
    early = dataclasses.replace(finished, actor_steps=1, stopped_early=True)

    assert resuming.has_work_left(SAVED, SAVED, None)
    assert resuming.has_work_left(SAVED, SAVED, dataclasses.replace(finished, status="stopped"))
    assert not resuming.has_work_left(SAVED, SAVED, finished)
    assert resuming.has_work_left(SAVED, longer, finished)
    assert not resuming.has_work_left(SAVED, SAVED, early)
    assert resuming.has_work_left(SAVED, higher, early)


def test_a_change_that_never_trained_leaves_no_history(tmp_path):
    directory = RunDirectory(FIXTURES / "dqn")
    step, n_step = directory.checkpoints.newest_counts().actor_steps, SAVED.builder.config["n_step"]
    history = [Change(1, "discount", 0.9, 0.8), Change(step, "seed", 7, SAVED.seed), Change(step, "n_step", 9, n_step)]
    saved = dataclasses.replace(SAVED, changes=history)
    builder = dataclasses.replace(SAVED.builder, config=SAVED.builder.config | {"n_step": 8})
    new = dataclasses.replace(SAVED, seed=7, builder=builder)

    assert resuming.with_changes(saved, new, directory).changes == [history[0], Change(step, "n_step", 9, 8)]
    assert resuming.with_changes(saved, new, RunDirectory(tmp_path)).changes == []


def test_resuming_on_the_command_line_stretches_a_presets_schedule(tmp_path):
    flags = [*TINY_FLAGS, "--steps=200", "--eval-episodes=0", "--seed=2", "--out", str(tmp_path)]
    assert main(["train", "dqn", "CartPole-v1", *flags]) == 0
    assert read(tmp_path, "config")["builder"]["config"]["learning_rate_decay_updates"] == 200 * 4 / 16
    assert main(["resume", str(tmp_path), "--steps=100"]) == 0
    # The first 200 steps made a quarter of an update each, and the next 200 make a half.
    assert main(["resume", str(tmp_path), "--steps=400", "--samples-per-insert=8"]) == 0
    config = read(tmp_path, "config")
    assert config["builder"]["config"]["learning_rate_decay_updates"] == 150
    assert (config["preset"], config["seed"]) == ("dqn CartPole-v1", 2)


def test_a_finished_run_does_not_stand_in_for_another(tmp_path):
    def finish(**keywords):
        return train(Experiment.from_preset("dqn", MATCH, steps=100, **keywords), tmp_path, resume=True)

    result, config = finish(**TINY), read(tmp_path, "config")
    assert finish() == result == finish(**TINY)
    for change in ({"learning_rate": 0.1}, {"seed": 1}, {"wrapper": LIMIT}, {"num_envs": 2}, {"network": narrow}):
        with pytest.raises(UsageError, match="has already finished with"):
            finish(**change, name="other")
    with pytest.raises(UsageError, match=r"finished with learning_rate 0\.001, not 0\.1"):
        train(tiny(steps=100, learning_rate=0.1), tmp_path, resume=True)
    assert read(tmp_path, "config") == config


def test_a_data_set_that_was_replaced_is_a_change(tmp_path, caplog):
    def record(seed):
        acmekit.record(tmp_path / "expert", tmp_path / f"set{seed}", episodes=4, seed=seed)
        return tmp_path / f"set{seed}"

    def clone(updates):
        experiment = Experiment.from_preset(BCBuilder, MATCH, dataset=str(first), hidden_sizes=(4,), updates=updates)
        return train(experiment, tmp_path / "clone", resume=True)

    train(tiny(steps=100), tmp_path / "expert")
    first, second = record(0), record(1)
    clone(10)
    first.rename(tmp_path / "aside")
    second.rename(first)
    with pytest.raises(UsageError, match="already finished with dataset_sha256"):
        clone(10)
    clone(20)
    (change,) = read(tmp_path / "clone", "config")["changes"]
    assert (change["name"], change["actor_steps"]) == ("dataset_sha256", 10) and "dataset_sha256 changes" in caplog.text


def test_resume_refuses_a_saved_setting_that_the_agent_no_longer_has(tmp_path, capsys):
    content = read(FIXTURES / "dqn", "config")
    content["builder"]["config"]["boldness"] = 2
    RunDirectory(tmp_path).write("config", content)
    assert main(["resume", str(tmp_path)]) == 2 and "'boldness' in config.json" in capsys.readouterr().err


def test_a_run_whose_checkpoints_were_deleted_keeps_its_metrics(tmp_path):
    acmekit.run(tiny(steps=20), tmp_path, eval_episodes=0)
    episodes = rows(tmp_path, "episodes")
    shutil.rmtree(tmp_path / "checkpoints")
    (tmp_path / "summary.json").unlink()  # As after a kill.
    with pytest.raises(UsageError, match="are gone"):
        acmekit.run(tiny(steps=30), tmp_path, resume=True)
    assert rows(tmp_path, "episodes") == episodes != []
    shutil.rmtree(tmp_path / "metrics")
    assert acmekit.run(tiny(steps=30), tmp_path, resume=True).actor_steps == 30


def test_no_command_overwrites_the_files_of_a_run(tmp_path, capsys):
    run = shutil.copytree(FIXTURES / "dqn", tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    before = {path: path.read_bytes() for path in run.glob("metrics/*")}
    for command, message in [
        (["resume", run, "--steps", 1000], "are gone"),
        (["report", run, "--out", tmp_path / "r.html", "--csv", run / "metrics/evaluator.csv"], "among the files"),
        (["train", "dqn", MATCH, "--out", run / "replay"], "among the files"),
        (["train", "dqn", MATCH, "--out", run], "already holds a run"),
        (["sweep", "dqn", MATCH, "--out", run], "holds a single run"),
    ]:
        assert main(list(map(str, command))) == 2 and message in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in run.glob("metrics/*")}


def test_resume_takes_a_config_file_arguments_wrappers_and_a_network(tmp_path):
    run, file = tmp_path / "run", tmp_path / "more.yaml"
    flags = [*TINY_FLAGS[2:], "--no-preset", "--eval-episodes", "0", "--network", f"{__file__}:narrow"]
    assert main(["train", "dqn", "CartPole-v1", *flags, "--steps", "20", "--out", str(run)]) == 0
    file.write_text("steps: 30\ndiscount: 0.5\n")
    flags = ["--config", str(file), "--env-arg", "sutton_barto_reward=true", "--wrapper", LIMIT]
    assert main(["resume", str(run), *flags, "--network", f"{__file__}:just_as_narrow"]) == 0
    record = RunRecord.read(RunDirectory(run))
    assert (record.steps, record.builder.config["discount"], record.builder.config["batch_size"]) == (30, 0.5, 16)
    assert record.environment.arguments == {"sutton_barto_reward": True}
    assert record.wrappers_in_words() == ["TimeLimit(max_episode_steps=9)"]
    assert record.networks.reference.endswith(":just_as_narrow")


@dataclasses.dataclass(frozen=True, kw_only=True)
class WideConfig(builders.DQNConfig):
    hidden_sizes: tuple[int, ...] = (512,)


class DQNBuilder(builders.DQNBuilder):
    config_class = WideConfig


def test_init_from_tells_a_class_from_its_parent_of_the_same_name(tmp_path):
    run = RunDirectory(shutil.copytree(FIXTURES / "dqn", tmp_path / "run"))

    def hidden_sizes():
        return Experiment.from_preset(DQNBuilder, MATCH, init_from=run.path).builder.config.hidden_sizes

    assert hidden_sizes() == (512,)  # Over its parent's run, the default that it has changed wins.
    content = run.config()
    content["builder"]["reference"] = f"{__file__}:DQNBuilder"
    run.write("config", content)
    assert list(hidden_sizes()) == SAVED.builder.config["hidden_sizes"]
