"""What setup.py asks for of releases and platforms that the tests do not run on."""

import runpy
import sys
import types
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version


@pytest.fixture
def declared(monkeypatch):
    arguments = {}
    setuptools = types.SimpleNamespace(setup=arguments.update, find_packages=dict)
    monkeypatch.setitem(sys.modules, "setuptools", setuptools)
    runpy.run_path(str(Path(__file__).parents[1] / "setup.py"))
    return arguments


@pytest.mark.skipif(sys.version_info < (3, 13), reason="only the newest stack has upper bounds")
@pytest.mark.parametrize("name", ["jax", "dm-haiku", "optax", "chex", "numpy"])
def test_no_release_after_the_one_that_is_tested_can_be_installed(name, declared):
    """NumPy's patch releases only mend, so they are let in."""
    requirements = map(Requirement, declared["install_requires"])
    (own,) = [each for each in requirements if each.name == name and (not each.marker or each.marker.evaluate())]
    tested = Version(metadata.version(name))
    later = [f"{tested.major + 1}", f"{tested.major}.{tested.minor + 1}"]
    if name != "numpy":
        later.append(f"{tested.major}.{tested.minor}.{tested.micro + 1}")
    assert tested in own.specifier and not list(own.specifier.filter(later))


@pytest.mark.parametrize(
    ("system", "machine", "has_wheel"),
    [("linux", "x86_64", True), ("darwin", "arm64", True), ("linux", "aarch64", False)],
)
def test_the_envs_extra_asks_for_box2d_only_where_it_has_a_wheel(system, machine, has_wheel, declared):
    (box2d,) = [each for each in map(Requirement, declared["extras_require"]["envs"]) if "box2d" in each.extras]
    platform = {"sys_platform": system, "platform_machine": machine}
    assert (box2d.marker is None or box2d.marker.evaluate(platform)) == has_wheel
