"""Runs each page's snippets as they are written, in order, in an empty folder."""

import re
import shlex
from pathlib import Path

import jax
import pytest
from helpers import read, spec_of

from acmekit.cli import main
from acmekit.networks import as_network
from acmekit.testing import Corridor

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"(?sm)^```(python|sh|yaml)\n(.*?)^```")
FILE_NAME = re.compile(r" *# (\w+\.\w+)(, continued)?\n")
# scripts/check-notebook runs this one, in Jupyter.
NOTEBOOK = ROOT / "docs/python.md"
PAGES = [page for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")] if BLOCK.search(page.read_text())]


def run_commands(block):
    for line in block.replace("\\\n", " ").splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "make":
            assert f"\nmake {arguments[0]}\n" in (ROOT / ".ci/run").read_text()
        else:
            assert program == "acmekit" and main(arguments) == 0, line


def check_networks(names):
    key, spec = jax.random.PRNGKey(0), spec_of(Corridor())
    observations = jax.random.normal(key, (4, *spec.observations.shape))
    own = names["make_networks"](spec).q
    assert own.apply(own.init(key, observations), observations).shape == (4, spec.actions.num_values)

    stateful = as_network(names["q"])
    before = stateful.init(key, observations)
    _, after = stateful.train(before, key, observations + 1)
    assert (stateful.apply(before, observations) != stateful.apply(after, observations)).any()


def check_replay(names):
    assert names["rewards"].shape == (32,) and set(names["mask"].sum(1)) == {2, 4}


def check_tutorial(names):
    page = Path("report.html").read_text()
    for agent in ("DQN", "ModestDQN"):
        assert f"</i>{agent}</span></td><td>3</td>" in page
    assert 'alt="penalty against' in page and read("runs/td3", "summary")["eval_return"] > -400


def check_policies(names):
    assert int(names["action"]) in (0, 1)


CHECKS = {"networks": check_networks, "replay": check_replay, "tutorial": check_tutorial, "policies": check_policies}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("page", sorted(set(PAGES) - {NOTEBOOK}), ids=lambda page: page.stem)
def test_a_pages_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, block in BLOCK.findall(page.read_text()):
        if named := FILE_NAME.match(block):
            with open(named[1], "a") as file:
                file.write(block + "\n")
        elif language == "python":
            exec(block, names)
        elif "# Needs a cluster.\n" not in block:
            run_commands(block)
    if page.stem in CHECKS:
        CHECKS[page.stem](names)
