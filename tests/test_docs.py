"""The docs' code runs, their links lead somewhere, and they name every public name."""

import importlib
import re
import shlex
import shutil
from pathlib import Path

import jax
import pytest
from helpers import left_to_3_13, spec_of

from acmekit.cli import main
from acmekit.networks import as_network
from acmekit.testing import Corridor

KEY = jax.random.PRNGKey(0)
ROOT = Path(__file__).parents[1]
PACKAGES = [
    "actors",
    "adders",
    "builders",
    "data",
    "envs",
    "launch",
    "learners",
    "losses",
    "networks",
    "replay",
    "reports",
]
PACKAGES += ["protocols", "replay.recipes", "runs", "settings", "specs", "testing", "trees", "types"]


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / page).read_text())


def run_commands(block):
    """With fewer steps."""
    for line in block.replace("\\\n", " ").splitlines():
        program, *arguments = shlex.split(re.sub(r"--steps \d+", "--steps 1200", line), comments=True)
        assert program == "acmekit" and main(arguments) == 0


@pytest.mark.slow
def test_the_readmes_subclass_and_commands_work_and_its_run_can_be_exported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cautious.py").write_text(*blocks("README.md", "python"))
    run_commands(blocks("README.md", "sh")[1])
    assert "CautiousDQN" in Path("report.html").read_text()

    shutil.move("runs/cautious", "runs/cartpole")
    run_commands("acmekit export runs/cartpole")
    exec(*blocks("docs/tools.md", "python"), names := {})
    assert int(names["action"]) in (0, 1)


@left_to_3_13
@pytest.mark.slow
def test_the_commands_for_data_sets_and_hindsight_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_commands(blocks("docs/offline.md", "sh")[0] + blocks("docs/hindsight.md", "sh")[0])
    assert len(list(Path("runs").glob("*/summary.json"))) == 4


def test_the_replay_pages_code_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks("docs/replay.md", "python")), names := {})
    assert names["rewards"].shape == (32,) and set(names["mask"].sum(1)) == {2, 4}


def test_the_networks_pages_code_works():
    exec("\n".join(blocks("docs/networks.md", "python")), names := {})
    spec = spec_of(Corridor())
    observations = jax.random.normal(KEY, (4, *spec.observations.shape))
    own = names["make_networks"](spec).q
    assert own.apply(own.init(KEY, observations), observations).shape == (4, spec.actions.num_values)

    stateful = as_network(names["q"])
    before = stateful.init(KEY, observations)
    _, after = stateful.train(before, KEY, observations + 1)
    assert (stateful.apply(before, observations) != stateful.apply(after, observations)).any()


@pytest.mark.parametrize("package", ["", *PACKAGES])
def test_every_public_name_is_documented(package):
    words = set(re.findall(r"\w+", "".join((ROOT / f"docs/{page}.md").read_text() for page in ("api", "replay"))))
    assert not set(importlib.import_module(f"acmekit.{package}".rstrip(".")).__all__) - words


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for file, heading in re.findall(r"\]\((?!https)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text()) if heading else []
            assert not heading or heading in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles]
