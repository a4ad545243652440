"""What setup.py asks for on platforms that the tests do not run on."""

import runpy
import sys
import types
from pathlib import Path

import pytest
from packaging.requirements import Requirement


@pytest.mark.parametrize(
    ("system", "machine", "has_wheel"),
    [("linux", "x86_64", True), ("darwin", "arm64", True), ("linux", "aarch64", False)],
)
def test_the_envs_extra_asks_for_box2d_only_where_it_has_a_wheel(system, machine, has_wheel, monkeypatch):
    declared = {}
    setuptools = types.SimpleNamespace(setup=declared.update, find_packages=dict)
    monkeypatch.setitem(sys.modules, "setuptools", setuptools)
    runpy.run_path(str(Path(__file__).parents[1] / "setup.py"))
    (box2d,) = [each for each in map(Requirement, declared["extras_require"]["envs"]) if "box2d" in each.extras]
    platform = {"sys_platform": system, "platform_machine": machine}
    assert (box2d.marker is None or box2d.marker.evaluate(platform)) == has_wheel
