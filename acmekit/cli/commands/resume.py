"""`acmekit resume`."""

from collections.abc import Sequence

from acmekit.builders.registry import config_fields
from acmekit.cli.layering import apply_settings, run_fields_beside
from acmekit.cli.parser import Parser
from acmekit.cli.training import train
from acmekit.runs import RunDirectory
from acmekit.runs.config import RunConfig
from acmekit.runs.options import lasting, leaves_reverb
from acmekit.training import recording


def main(arguments: Sequence[str]) -> int:
    """Continues a run, and returns the exit status."""
    parser = Parser("resume", "--steps or --updates is the new total. Settings that are not given stay as they were.")
    parser.usage = "acmekit resume DIR [settings]"
    parser.add_argument("directory", metavar="DIR")
    if not arguments or arguments[0].startswith("-"):
        parser.add_settings("run", run_fields_beside(()))
        parser.parse(arguments)
        parser.error("give the run directory first")
    directory = RunDirectory(arguments[0])
    config = RunConfig.read(directory)
    experiment = recording.rebuild(directory, warn=False)  # `run` warns of changed code.
    agent_fields = config_fields(type(experiment.builder))
    saved = lasting(config.options) | {"updates" if config.offline else "steps": config.steps, "seed": config.seed}
    parser.add_settings("run", run_fields_beside(agent_fields), saved)
    parser.add_settings(config.builder.name, agent_fields, config.builder.config)
    experiment, given = apply_settings(experiment, parser.parse(arguments).given)
    if config.options.launcher == "manual" and not leaves_reverb(config.options, given):
        given.setdefault("launcher", "manual")
    return train(experiment, directory.path, True, given)
