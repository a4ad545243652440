"""`acmekit resume`."""

from collections.abc import Sequence

from acmekit.builders.registry import config_fields
from acmekit.cli.layering import RUN_FLAGS
from acmekit.cli.parser import Parser
from acmekit.cli.training import train
from acmekit.runs import RunDirectory
from acmekit.runs.config import RunConfig
from acmekit.runs.options import lasting, leaves_reverb
from acmekit.training import layering, recording
from acmekit.training.experiment import Experiment


def main(arguments: Sequence[str]) -> int:
    """Continues a run, and returns the exit status."""
    parser = Parser("resume", "--steps or --updates is the new total. Settings that are not given stay as they were.")
    parser.usage = "acmekit resume DIR [settings]"
    parser.add_argument("directory", metavar="DIR")
    if not arguments or arguments[0].startswith("-"):
        parser.add_settings("run", RUN_FLAGS)
        parser.parse(arguments)
        parser.error("give the run directory first")
    directory = RunDirectory(arguments[0])
    config = RunConfig.read(directory)
    recorded = recording.rebuild(directory, warn=False)  # `run` warns of changed code.
    builder_class = type(recorded.builder)
    saved = lasting(config.options) | {"updates" if config.offline else "steps": config.steps, "seed": config.seed}
    parser.add_settings("run", RUN_FLAGS, saved)
    # A field with the name of one of the run's flags stays as it was.
    agent_fields = {name: field for name, field in config_fields(builder_class).items() if name not in RUN_FLAGS}
    parser.add_settings(config.builder.name, agent_fields, config.builder.config)
    given = parser.parse(arguments).given
    sources = layering.read_sources(builder_class, recorded.environment_factory, given, RUN_FLAGS)
    resolved = layering.resolve(sources, directory)
    options = {}
    if config.options.launcher == "manual" and "launcher" not in given and not leaves_reverb(config.options, given):
        options["launcher"] = "manual"
    return train(Experiment(**resolved.fields, resolved=resolved), directory.path, True, options)
