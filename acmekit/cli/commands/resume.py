"""`acmekit resume`."""

from collections.abc import Sequence

from acmekit.builders.registry import config_fields
from acmekit.cli.parser import Parser
from acmekit.cli.request import RUN_FIELDS, with_settings
from acmekit.cli.train import report
from acmekit.launch import record, run
from acmekit.replay import has_reverb
from acmekit.runs import RunDirectory

# These were about one launch, not about the run.
_NOT_CARRIED_OVER = ("max_hours", "progress")


def main(arguments: Sequence[str]) -> int:
    parser = Parser("resume", "--steps is the new total. Settings that are not given stay as they were.")
    parser.usage = "acmekit resume DIR [settings]"
    parser.add_argument("directory", metavar="DIR")
    if not arguments or arguments[0].startswith("-"):
        parser.add_settings("run", RUN_FIELDS)
        parser.parse(arguments)
        parser.error("give the run directory first")
    directory = RunDirectory(arguments[0])
    experiment, config = record.rebuild(directory), directory.config()
    saved = {name: value for name, value in config["options"].items() if name not in _NOT_CARRIED_OVER}
    parser.add_settings("run", RUN_FIELDS, saved | {"steps": config["steps"], "seed": config["seed"]})
    parser.add_settings(config["builder"]["name"], config_fields(type(experiment.builder)), config["builder"]["config"])
    _, given = parser.parse(arguments)
    if not has_reverb() or given.get("replay") == "memory":
        given = {"launcher": "single", "replay": "memory"} | given
    if given.get("launcher", saved["launcher"]) != saved["launcher"]:
        saved |= {"ray_address": None, "address": None, "replay": "reverb"}
    if given.get("launcher") == "single":
        saved = {name: value for name, value in saved.items() if name not in ("num_actors", "lockstep")}
    experiment = with_settings(experiment, given)
    return report(lambda: run(experiment, directory.path, resume=True, **saved | given))
