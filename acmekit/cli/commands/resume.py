"""`acmekit resume`."""

import dataclasses
from collections.abc import Sequence

from acmekit.builders.registry import config_fields
from acmekit.cli.layering import RUN_FIELDS, apply_settings
from acmekit.cli.parser import Parser
from acmekit.cli.training import train
from acmekit.replay import has_reverb
from acmekit.runs import RunDirectory
from acmekit.runs.config import RunConfig
from acmekit.training import recording

# These were about one launch, not about the run.
_NOT_CARRIED_OVER = ("max_hours", "progress")


def main(arguments: Sequence[str]) -> int:
    """Continues a run, and returns the exit status."""
    parser = Parser("resume", "--steps is the new total. Settings that are not given stay as they were.")
    parser.usage = "acmekit resume DIR [settings]"
    parser.add_argument("directory", metavar="DIR")
    if not arguments or arguments[0].startswith("-"):
        parser.add_settings("run", RUN_FIELDS)
        parser.parse(arguments)
        parser.error("give the run directory first")
    directory = RunDirectory(arguments[0])
    config = RunConfig.read(directory)
    experiment = recording.rebuild(directory)
    saved = dataclasses.asdict(config.options)
    for name in _NOT_CARRIED_OVER:
        del saved[name]
    parser.add_settings("run", RUN_FIELDS, saved | {"steps": config.steps, "seed": config.seed})
    parser.add_settings(config.builder.name, config_fields(type(experiment.builder)), config.builder.config)
    experiment, given = apply_settings(experiment, parser.parse(arguments).given)
    return train(experiment, directory.path, True, _merged(saved, given))


def _merged(saved: dict[str, object], given: dict[str, object]) -> dict[str, object]:
    """The given options over the saved ones, without those saved ones that belong to another launcher or engine."""
    if not has_reverb() or given.get("replay") == "memory":
        given = {"launcher": "single", "replay": "memory"} | given
    if given.get("launcher", saved["launcher"]) != saved["launcher"]:
        saved = saved | {"ray_address": None, "address": None, "replay": "reverb"}
    if given.get("launcher") == "single":
        saved = saved | {"num_actors": 1, "lockstep": False}
    return saved | given
