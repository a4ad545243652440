"""No text argument reaches a file that people share."""

import functools
import json
import os
from pathlib import Path

import pytest
from helpers import TINY_FLAGS

import acmekit
from acmekit import privacy
from acmekit.cli import main

TASK = """
import gymnasium
from acmekit.testing import Corridor

def make(headers, token, length=3, fails=False):
    assert token == "from-the-shell"
    environment = Corridor(length)
    if fails:
        def step(action):
            raise ConnectionError(f"{headers['auth'][0].split()[1]} and {token} were refused")
        environment.step = step
    return environment

def wrap(environment, dsn):
    return gymnasium.Wrapper(environment)
"""


@pytest.fixture(autouse=True)
def forget_arguments(monkeypatch):
    monkeypatch.setattr(privacy, "_passed", {})


@pytest.mark.parametrize("value", [None, True, 7, 9.81, [1, (2, 3.5)], "env:KEY", "text-0123abcd"])
def test_numbers_and_names_of_variables_are_shown(value):
    assert privacy.shareable(value) == value


def test_all_else_has_a_tag_of_its_own():
    values = ["a", "b", b"a", ["a"], {"a": 1}, [1, {"a": ["b"]}], 123456789012, Path("a")]
    tags = [privacy.shareable(value) for value in values]
    assert len(set(tags)) == len(values) and all(map(privacy.TAG.fullmatch, tags))
    assert privacy.shareable({"a": (1, "x"), "b": 2}) == privacy.shareable({"b": 2, "a": [1, "x"]})


def test_a_call_keeps_its_numbers():
    tag = privacy.shareable("hush")
    assert privacy.shareable_call("m:Clip(low=-inf,high=2)") == "m:Clip(low=-inf,high=2)"
    assert privacy.shareable_call("m:Log('hush', n=2, key=hush)") == f"m:Log({tag!r}, n=2, key={tag!r})"
    assert "hush" not in privacy.shareable_call("m:Log(key='hush")


def test_a_variable_is_read_at_any_depth_and_other_arguments_are_not_copied(monkeypatch):
    own, factory = ["mine"], functools.partial(dict, headers={"auth": ["env:TEST_KEY"]})
    with pytest.raises(acmekit.UsageError, match="TEST_KEY, which is not set"):
        privacy.resolve_partial(factory)
    monkeypatch.setenv("TEST_KEY", "007")
    assert privacy.resolve_partial(factory)() == {"headers": {"auth": ["007"]}}
    assert privacy.resolve_arguments({"log": own})["log"] is own


def test_an_error_names_the_argument_that_it_quotes():
    privacy.resolve_arguments({"dsn": "postgres://me:hunter22@db/x", "mode": "rgb"})
    assert privacy.redact("hunter22 is wrong for rgb, not rgb_array") == "<dsn> is wrong for <mode>, not rgb_array"


@pytest.mark.parametrize(
    ("secret", "quoted", "redacted"),
    [
        ("https://sim.invalid/v2/1f3a-77c2-e9", "no answer for url: /v2/1f3a-77c2-e9", "no answer for url: /v2/<key>"),
        ("FirstLine1\nSecondLine2é\n", json.dumps("FirstLine1\nSecondLine2é\n"), r'"<key>\n<key>\u00e9\n"'),
    ],
)
def test_so_does_one_that_quotes_a_urls_path_or_escapes_the_text(secret, quoted, redacted):
    privacy.resolve_arguments({"key": secret})
    assert privacy.redact(quoted) == redacted


def test_only_the_private_config_holds_text_and_a_report_tells_runs_apart(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TEST_TOKEN", "from-the-shell")
    Path("task.py").write_text(TASK)

    def train(out, key, *more):
        arguments = [f"--env-arg=headers={{auth: [Bearer {key}]}}", "--env-arg=token=env:TEST_TOKEN"]
        wrapper = "--wrapper=task.py:wrap(dsn='db://me:hush-wrapper@host')"
        quick = [*TINY_FLAGS, "--steps=60", "--eval-episodes=1", f"--out=runs/{out}"]
        return main(["train", "dqn", "task.py:make", *arguments, wrapper, *quick, *more])

    assert train("a", "hush-one") == train("b", "hush-two") == 0
    assert main(["resume", "runs/a", "--steps=80"]) == main(["eval", "runs/a", "--episodes=1"]) == 0
    assert train("c", "hush-one") == train("c", "hush-new", "--resume", "--steps=80") == 0
    assert train("failed", "hush-one", "--env-arg=fails=true") == 1
    assert "<headers> and <token> were refused" in acmekit.load_result("runs/failed").error
    assert main(["report", "runs", "--csv=all.csv", "--group-by=env_arg.headers"]) == 0
    assert len({line.split(",")[1] for line in Path("all.csv").read_text().splitlines()[1:]}) == 3

    printed = "".join(capfd.readouterr())
    assert "hush" not in printed and "from-the-shell" not in printed
    for path in filter(Path.is_file, Path().rglob("*")):
        if path.name == "config.json":
            assert os.stat(path).st_mode & 0o077 == 0 and "from-the-shell" not in path.read_text()
        elif path.suffix not in (".py", ".pyc"):
            assert b"hush" not in path.read_bytes() and b"from-the-shell" not in path.read_bytes(), path

    page = acmekit.report(["runs/a", "runs/b"], show="headers").read_text()
    assert "hush-one" in page and "hush-two" in page and "hush-wrapper" not in page
