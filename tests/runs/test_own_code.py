"""Runs of the user's own code: edited, moved, deleted, or defined in the training script."""

import dataclasses
import functools
import hashlib
import json
import runpy
import shutil
import sys

import pytest
from helpers import MATCH, TINY, TINY_FLAGS, install, read, tiny

import acmekit
from acmekit import UsageError, ownership, references
from acmekit.builders import DQNBuilder
from acmekit.cli import main
from acmekit.config import recording
from acmekit.runs import RunDirectory
from acmekit.runs.code import scripts
from acmekit.testing import Match

QUICK = {"replay": "memory", "eval_episodes": 0}
QUICK_FLAGS = [*TINY_FLAGS, "--replay", "memory", "--eval-episodes", "0"]
AGENT = """
from acmekit.builders import DQNBuilder
from acmekit.testing import Corridor
from own_parts.sizes import LENGTH

class Mine(DQNBuilder):
    boldness = 1

def make():
    return Corridor(LENGTH)
"""
SCRIPT = f"""
import functools, pathlib
import acmekit
from acmekit.builders import DQNBuilder, DQNConfig
from acmekit.testing import Match

CONFIG = DQNConfig(**{TINY})

def networks(spec, sizes):
    return DQNBuilder(DQNConfig(hidden_sizes=sizes)).make_networks(spec)

class Mine(DQNBuilder):
    pass

here = pathlib.Path(__file__).parent
(here / "has run").touch(exist_ok=False)
factory = functools.partial(networks, sizes=(16,))
result = acmekit.run(acmekit.Experiment(Mine(CONFIG), Match, 4, network_factory=factory), here / "run", **{QUICK})
"""
IS_REGISTERED = "f = lambda: g.registry.pop('O-v7').entry_point.__name__ == 'e'"


@pytest.fixture
def forget(monkeypatch):
    """A function that makes this process forget the user's files, as a new one would not know them."""
    path = list(sys.path)
    monkeypatch.setattr(sys, "path", list(path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        sys.path[:] = path
        sys.path_importer_cache.clear()
        ownership._record_lines.cache_clear()
        for name in [name for name in sys.modules if name.startswith("own_parts")]:
            del sys.modules[name]
        for name, module in list(sys.modules.items()):
            if name.startswith(references.FILE_MODULE) and module.__file__.endswith("/agent.py"):
                del sys.modules[name]

    yield forget
    forget()


@pytest.fixture
def project(tmp_path, forget):
    (tmp_path / "project/own_parts").mkdir(parents=True)
    (tmp_path / "project/own_parts/sizes.py").write_text("LENGTH = 2")
    (tmp_path / "project/agent.py").write_text(AGENT)
    return tmp_path / "project"


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def train_in(project, steps, out="runs/a"):
    own = [f"{project}/agent.py:Mine", f"{project}/agent.py:make"]
    assert main(["train", *own, *QUICK_FLAGS, "--steps", str(steps), "--out", str(project / out), "--resume"]) == 0
    return project / out


def test_an_edit_is_warned_of_once_and_both_hashes_are_kept(project, forget, capsys):
    run, hashes = train_in(project, 4), [sha256(project / "agent.py")]
    for boldness, resume in [(2, lambda: train_in(project, 8)), (3, lambda: main(["resume", str(run), "--steps=12"]))]:
        (project / "agent.py").write_text(AGENT.replace("boldness = 1", f"boldness = {boldness}"))
        hashes.append(sha256(project / "agent.py"))
        forget()
        resume()
        assert capsys.readouterr().err.count("agent.py has changed since this run was trained") == 1
    history = read(run, "config")["changes"]
    assert [each["name"] for each in history] == ["agent_code", "agent.py"] * 2
    assert [(each["actor_steps"], each["old"], each["new"]) for each in history[1::2]] == [
        (4, *hashes[:2]),
        (8, *hashes[1:]),
    ]
    assert sorted(map(sha256, run.glob("code/*/agent.py"))) == sorted(hashes)


def copied(run):
    return sorted(path.name for path in run.glob("code/**/*.py"))


def test_a_library_that_is_installed_beside_the_users_files_is_not_copied(project):
    install(project, "own_parts/sizes.py", "LENGTH = 2")
    assert copied(train_in(project, 4)) == ["agent.py"]


def test_the_users_file_is_copied_though_an_installer_lists_a_librarys_of_that_name(project):
    install(project, "own_parts/sizes.py", "LENGTH = 3")
    (project / "own_parts/sizes.py").write_text("LENGTH = 2")
    assert copied(train_in(project, 4)) == ["agent.py", "sizes.py"]


def test_a_project_is_copied_whatever_its_folder_is_called_and_though_it_is_installed_for_editing(project):
    project = project.rename(project.with_name("my-packages"))
    (project / "parts.egg-info").mkdir()
    (project / "parts.egg-info/SOURCES.txt").write_text("agent.py\nown_parts/sizes.py\n")
    assert copied(train_in(project, 4)) == ["agent.py", "sizes.py"]


def test_a_run_plays_its_copy_of_a_file_that_an_installer_has_since_replaced(project, forget):
    run = train_in(project, 4)
    install(project, "agent.py", "raise RuntimeError('not the Mine and make that were trained')")
    forget()
    assert main(["eval", str(run), "--episodes", "1"]) == 0


def test_a_moved_project_uses_its_own_files_and_a_run_alone_its_copy(project, tmp_path, forget, caplog):
    def files_used(run):
        forget()
        experiment = recording.rebuild(RunDirectory(run))
        builder_file = sys.modules[type(experiment.builder).__module__].__file__
        return builder_file, experiment.environment_factory.name, sys.modules["own_parts.sizes"].__file__

    def files_in(folder):
        return f"{folder}/agent.py", f"{folder}/agent.py:make", f"{folder}/own_parts/sizes.py"

    train_in(project, 4)
    moved = shutil.copytree(project, tmp_path / "moved")
    hidden = project.rename(tmp_path / "hidden")
    forget()
    assert main(["eval", str(moved / "runs/a"), "--episodes", "1"]) == 0
    hidden.rename(project)
    assert files_used(moved / "runs/a") == files_in(moved)
    shutil.rmtree(project)
    older = shutil.copytree(moved / "runs/a", moved / "older", ignore=shutil.ignore_patterns("code"))
    config = read(older, "config")
    for record in (config["builder"], config["environment"]):
        record["source"] = {key: record["source"][key] for key in ("file", "sha256", "git_commit")}
        del record["fingerprint"]
    (older / "config.json").write_text(json.dumps(config))
    assert files_used(older) == files_in(moved) and "changed" not in caplog.text

    alone = (moved / "runs/a").rename(tmp_path / "alone")
    shutil.rmtree(moved)
    assert files_used(alone) == files_in(*alone.glob("code/*")) and "the run's copy" in caplog.text
    assert main(["resume", str(alone), "--steps", "8"]) == 0
    assert (read(alone, "summary")["actor_steps"], read(alone, "config")["changes"]) == (8, [])


def test_a_scripts_definitions_load_without_running_it_again(tmp_path, forget, capsys):
    (tmp_path / "train.py").write_text(SCRIPT)
    runpy.run_path(str(tmp_path / "train.py"), run_name="__main__")
    run = str(tmp_path / "run")
    assert main(["resume", run, "--steps", "8"]) == main(["eval", run, "--episodes", "1"]) == 0
    assert recording.rebuild(RunDirectory(run)).network_factory.keywords == {"sizes": (16,)}
    assert "warning: the commands" not in (errors := capsys.readouterr().err) and "changed" not in errors


@pytest.mark.parametrize(
    ("script", "outcome"),
    [
        ("import math\nA = 2\nB = A * math.inf\nraise SystemExit\ndef f(): return -B", -float("inf")),
        ("def f(): return N\nif __name__ == '__main__':\n  N = 3\n  print(1 / 0)", 3),
        ("try:\n  import not_here as m\nexcept ImportError:\n  m = 4\ndef f(): return m", 4),
        ("def f(size=5): return size\nfor size in (1, 2): 1 / 0", 5),
        ("import gymnasium as g\ng.register('Own-v9', 'a:b')\nf = lambda: g.registry.pop('Own-v9').version", 9),
        ("import gymnasium as g\ndef e(): 0\nif e: g.register('O-v7', '__main__:e')\n" + IS_REGISTERED, True),
        ("def f(): return n\nfor n in (1, 2): pass", "depends on `n`"),
        ("def f(): return n\nn = 1\nn = 2", "depends on `n`"),
        ("C = {}\nC['n'] = 1\ndef f(): return C", "depends on `C`"),
        ("def main():\n  global n\n  n = 1\ndef f(): return n", "depends on `n`"),
        ("import argparse\nargs = argparse.ArgumentParser().parse_args()\ndef f(): return args.n", "`args`"),
        ("log = open(__file__ + '.txt', 'w')\ndef f(): return log", "depends on `log`"),
        ("import acmekit\nbest = acmekit.run(None)\ndef f(): return best", "depends on `best`"),
        ("from acmekit import run as go\nbest = go(None)\ndef f(): return best", "would train again"),
    ],
)
def test_only_what_a_definition_needs_is_run_and_what_varies_is_refused(script, outcome, tmp_path):
    (tmp_path / "train.py").write_text(script)
    if isinstance(outcome, str):
        with pytest.raises(UsageError, match=outcome):
            scripts.load(tmp_path / "train.py", "f", "")
    else:
        assert scripts.load(tmp_path / "train.py", "f", "")() == outcome


def test_what_cannot_be_loaded_again_is_said_before_training(tmp_path):
    experiment = tiny(lambda: Match(), 4)
    networks = functools.partial(DQNBuilder.make_networks, experiment.builder)
    acmekit.run(dataclasses.replace(experiment, network_factory=networks), tmp_path, **QUICK)
    first, second = (tmp_path / "logs/run.log").read_text().splitlines()[:2]
    assert "network_factory or environment_factory: it is not defined at" in first and second.startswith("training")


def test_an_id_that_a_script_registers_as_it_runs_is_warned_of(tmp_path, caplog):
    (tmp_path / "train.py").write_text(
        "import gymnasium, helpers\nfrom acmekit.config import code_records\n"
        "def make(): return gymnasium.make('Late-v0')\n"
        "def main():\n  gymnasium.register('Late-v0', lambda: 0)\n"
        "  code_records.warn_of_what_cannot_be_loaded(helpers.tiny(make))\n  del gymnasium.registry['Late-v0']\nmain()"
    )
    runpy.run_path(str(tmp_path / "train.py"), run_name="__main__")
    assert "the script registers Late-v0 as it runs" in caplog.text


def test_a_sweep_does_not_take_a_finished_run_of_another_agent_for_its_own(project, capsys):
    flags = [MATCH, *QUICK_FLAGS, "--steps", "4"]
    assert main(["train", "dqn", *flags, "--out", str(project / "s/default/seed0")]) == 0
    assert main(["sweep", f"{project}/agent.py:Mine", *flags, "--seeds", "0", "--out", str(project / "s")]) == 2
    assert "Mine" in capsys.readouterr().err


def test_a_sweep_refuses_other_code_and_agrees_with_train_after_an_early_stop(project, forget, capsys):
    def sweep(agent, *more):
        forget()
        return main(["sweep", agent, MATCH, *flags, "--seeds", "0", "--out", str(project / "s"), *more])

    (project / "agent.py").write_text(AGENT.replace("Mine", "DQNBuilder"))
    own, run = f"{project}/agent.py:DQNBuilder", project / "s/default/seed0"
    flags = [*TINY_FLAGS, "--replay", "memory", "--steps", "20", "--eval-every", "5", "--eval-episodes", "1"]
    train = ["train", own, MATCH, *flags, "--resume", "--out", str(run)]
    assert main([*train, "--stop-at-return", "-1"]) == main(train) == sweep(own) == 0
    assert read(run, "summary")["actor_steps"] == 5 and "of which 1 are finished" in capsys.readouterr().out

    assert sweep("dqn") == sweep("dqn", "--seeds", "1") == 2
    (project / "agent.py").write_text((project / "agent.py").read_text() + "# A comment is no edit.")
    assert sweep(own) == 0
    (project / "agent.py").write_text((project / "agent.py").read_text().replace("boldness = 1", "boldness = 2"))
    assert sweep(own) == 2 and capsys.readouterr().err.count("edited code for its agent") == 3


def test_a_run_with_a_fingerprint_of_bytecode_resumes_unchanged_unless_its_file_is_edited(project, forget, capsys):
    def resume_as_older(steps):
        config = read(run, "config")
        config["builder"]["fingerprint"] = config["environment"]["fingerprint"] = "3.11:46af4840b4f3a604"
        (run / "config.json").write_text(json.dumps(config))
        forget()
        return [change["name"] for change in read(train_in(project, steps), "config")["changes"]]

    run = train_in(project, 4)
    assert resume_as_older(4) == resume_as_older(8) == [] and "changed" not in capsys.readouterr().err
    (project / "agent.py").write_text(AGENT.replace("boldness = 1", "boldness = 2"))
    assert "agent_code" in resume_as_older(12)
