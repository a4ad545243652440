"""Runs each page's snippets in order, in an empty folder.

A block whose first line is a comment with a file's name is appended to that file. A block with a comment that begins
"# Needs " is skipped, and a `train` command with no length is only checked.

To run another checkout's docs against this code, such as a release's, set ACMEKIT_DOCS to that checkout's folder.
"""

import os
import re
import runpy
import shlex
from pathlib import Path

import jax
import pytest
from helpers import read, spec_of

from acmekit.cli import main
from acmekit.networks import as_network
from acmekit.testing import Corridor

ROOT = Path(__file__).resolve().parents[2]
DOCS_ROOT = Path(os.environ.get("ACMEKIT_DOCS", ROOT)).resolve()
CODE_BLOCK = re.compile(r"(?sm)^```(python|sh|yaml)\n(.*?)^```")
FILE_NAME = re.compile(r" *# (\w+\.\w+)(, continued)?\n")
NEEDS = re.compile(r"(?m)^# Needs ")


def pages_with_snippets():
    pages = [DOCS_ROOT / "README.md", *sorted(DOCS_ROOT.glob("docs/**/*.md"))]
    names = [page.relative_to(DOCS_ROOT).as_posix() for page in pages if CODE_BLOCK.search(page.read_text("utf-8"))]
    if DOCS_ROOT == ROOT:
        names.remove("docs/python.md")  # scripts/check-notebook runs it in Jupyter.
    return names


def run_command(line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "make":
        assert re.search(rf"(?m)^{arguments[0]}:", (ROOT / "Makefile").read_text()), line
    elif program == "pip":
        assert arguments == ["install", "."], line  # `make wheel-check` tests the installation.
    else:
        assert program == "acmekit", line
        if arguments[0] == "train" and not {"--steps", "--updates", "--config", "--help"} & set(arguments):
            arguments[0] = "tables"  # A whole preset takes too long. This checks the agent, environment and flags.
        assert main(arguments) == 0, line


def run_snippets(page):
    """Returns the variables that the page's Python blocks define."""
    variables = {"__name__": "__main__"}
    for language, block in CODE_BLOCK.findall(page.read_text("utf-8")):
        if NEEDS.search(block):
            continue
        if file_name := FILE_NAME.match(block):
            with open(file_name[1], "a", encoding="utf-8") as file:
                file.write(block + "\n")
        elif language == "python":
            exec(block, variables)
        else:
            for line in block.replace("\\\n", " ").splitlines():
                run_command(line)
    return variables


def check_networks_run(variables):
    key = jax.random.PRNGKey(0)
    spec = spec_of(Corridor())
    observations = jax.random.normal(key, (4, *spec.observations.shape))

    wide = runpy.run_path("wide.py")["make_networks"](spec).q
    assert wide.apply(wide.init(key, observations), observations).shape == (4, spec.actions.num_values)

    batch_norm = as_network(variables["q"])
    before = batch_norm.init(key, observations)
    _, after = batch_norm.train(before, key, observations + 1)
    assert (batch_norm.apply(before, observations) != batch_norm.apply(after, observations)).any()


def check_samples_have_their_shapes(variables):
    assert variables["rewards"].shape == (32,)
    assert set(variables["mask"].sum(1)) == {2, 4}


def check_report_has_both_agents(variables):
    report = Path("report.html").read_text("utf-8")
    for agent in ("DQN", "ModestDQN"):
        assert f"</i>{agent}</span></td><td>2</td>" in report
    assert 'alt="penalty against' in report


def check_td3_learns(variables):
    assert read("runs/td3", "summary")["eval_return"] > -400


def check_export_acts(variables):
    assert int(variables["action"]) in (0, 1)


CHECKS = {
    "docs/modifying.md": check_report_has_both_agents,
    "docs/networks.md": check_networks_run,
    "docs/policies.md": check_export_acts,
    "docs/replay-buffer.md": check_samples_have_their_shapes,
    "docs/tutorial.md": check_td3_learns,
}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("page", pages_with_snippets())
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = run_snippets(DOCS_ROOT / page)
    if DOCS_ROOT == ROOT and page in CHECKS:
        CHECKS[page](variables)
