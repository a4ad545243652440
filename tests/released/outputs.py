"""Lists what users rely on: public names, flags, JSON keys and CSV columns."""

import contextlib
import csv
import importlib
import io
import json
import os
import re
from unittest import mock

import acmekit
from acmekit.cli import main

TASKS = {
    "dqn": "acmekit.testing:Match",
    "impala": "acmekit.testing:Reach",
    "maddpg": "acmekit.testing:Relay",
    "r2d2": "acmekit.testing:Match",
    "sac": "acmekit.testing:Reach",
}
# Their keys name the activities that happened to take time.
TIMINGS = ["seconds_spent", "time_shares"]


def printed(*arguments):
    """What a command that succeeds writes to standard output."""
    output = io.StringIO()
    # A wide terminal keeps each flag's help in one piece. The patch also undoes what a command sets.
    with mock.patch.dict(os.environ, COLUMNS="1000", NO_COLOR="1"), contextlib.redirect_stdout(output):
        status = main([str(argument) for argument in arguments])
    assert status == 0, f"{arguments} ended with status {status}"
    return output.getvalue()


def flags_in(help_text):
    """The arguments in a help text, with `--flag [default]` for a default and `--flag choice` for each choice."""
    found = []
    for entry in re.findall(r"(?m)^  \S.*(?:\n {3,}\S.*)?", help_text):
        usage = entry.strip().split("  ")[0].strip()
        flag, _, value = usage.removeprefix("-h, ").partition(" ")
        default = re.search(r"  .*( \[[^]]*\])$", entry)
        # The default engine depends on the stack.
        found.append(flag + default[1] if default and flag != "--replay" else flag)
        found += [f"{flag} {choice}" for choice in re.findall(r"[a-z_]{2,}", value)]
    return found


def commands():
    """The flags of every command. Under an agent's name are those that naming the agent adds to `train`."""
    names = re.findall(r"(?m)^  (\w+) ", printed("--help"))
    found = {name: flags_in(printed(name, "--help")) for name in names}
    for agent in TASKS:
        found[f"train {agent}"] = added_by_agent("train", agent)
    return found


def added_by_agent(command, agent):
    """The flags that a command takes only once it is given an agent."""
    general = flags_in(printed(command, "--help"))
    return [flag for flag in flags_in(printed(command, agent, "--help")) if flag not in general]


def public_names():
    """The names in each package's `__all__`, which are those of docs/api.md."""
    packages = [acmekit, *(importlib.import_module(f"acmekit.{name}") for name in acmekit._PACKAGES)]
    return {package.__name__: sorted(package.__all__) for package in packages}


def keys_in(value, prefix=""):
    """The path of every key in a JSON value. The items of a list are all under `[]`."""
    keys = set()
    if isinstance(value, list):
        for item in value:
            keys.update(keys_in(item, f"{prefix}[]/"))
    elif isinstance(value, dict):
        for key, item in value.items():
            inner = [] if key in TIMINGS else keys_in(item, f"{prefix}{key}/")
            keys.update(inner or [prefix + key])
    return sorted(keys)


def listings():
    """The keys that the commands which need no run print with `--json`."""
    found = {"list --json": keys_in(json.loads(printed("list", "--json")))}
    for agent, task in TASKS.items():
        found[f"tables {agent} --json"] = keys_in(json.loads(printed("tables", agent, task, "--json")))
    return found


def of_run(run):
    """The keys of a run's JSON files and of the commands that read it, and the columns of its CSV files."""
    found = {
        "status --json": keys_in(json.loads(printed("status", run, "--json"))),
        "eval --json": keys_in(json.loads(printed("eval", run, "--json", "--episodes", 1))),
    }
    for path in sorted(run.glob("*.json")):
        found[path.name] = keys_in(json.loads(path.read_text()))
    for path in sorted(run.glob("metrics/*.csv")):
        found[path.name] = next(csv.reader(path.read_text().splitlines()))
    return found


def breaks(recorded, current):
    """A line for each recorded flag, key or column that is gone."""
    found = []
    for name, entries in recorded.items():
        if name not in current:
            found.append(f"{name} is gone")
            continue
        missing = [entry for entry in entries if not _is_among(entry, current[name])]
        found += [f"{name}: {entry} is gone" for entry in missing]
    return found


def _is_among(entry, entries):
    """A key may gain keys beneath it, and a flag may gain a default."""
    return any(each == entry or each.startswith((f"{entry}/", f"{entry} [")) for each in entries)
