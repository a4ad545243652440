"""`acmekit resume`."""

from collections.abc import Sequence

from acmekit import settings
from acmekit.builders import registry
from acmekit.cli.commands.train import train
from acmekit.cli.parser import Parser
from acmekit.cli.request import RUN_FLAGS
from acmekit.config.experiment import Experiment
from acmekit.config.resolve import load_saved, read_sources, resolve
from acmekit.runs import RunDirectory
from acmekit.runs.record import RunRecord


def main(arguments: Sequence[str]) -> int:
    """Continues a run, and returns the exit status."""
    parser = Parser("resume", "--steps or --updates is the new total. Settings that are not given stay as they were.")
    parser.usage = "acmekit resume DIR [settings]"
    parser.add_argument("directory", metavar="DIR")
    if not arguments or arguments[0].startswith("-"):
        parser.add_settings("run", RUN_FLAGS)
        parser.parse(arguments)
        parser.error("give the run directory first")

    for flag in ("--config", "--env-arg", "--wrapper", "--network"):
        if any(word.partition("=")[0] == flag for word in arguments):
            parser.error(f"resume takes no {flag}. Repeat the train command with {flag}, --resume and --out")

    directory = RunDirectory(arguments[0])
    saved = RunRecord.read(directory)
    builder_class = load_saved(directory, "builder")
    environment_factory = load_saved(directory, "environment_factory")
    fields = registry.config_fields(builder_class)
    settings.parse_all(saved.builder.config, fields, "config.json")  # A renamed field would lose its value unnoticed.

    length = {"updates" if saved.offline else "steps": saved.steps}
    parser.add_settings("run", RUN_FLAGS, {**saved.options.inherited_on_resume(), **length, "seed": saved.seed})
    # A field with the name of one of the run's flags stays as it was.
    agent_flags = {name: field for name, field in fields.items() if name not in RUN_FLAGS}
    parser.add_settings(saved.builder.name, agent_flags, saved.builder.config)
    flags = parser.parse(arguments).given
    if saved.options.launcher == "manual" and not saved.options.leaves_reverb(flags):
        flags.setdefault("launcher", "manual")  # This command is the run's learner again.

    resolved = resolve(read_sources(builder_class, environment_factory, flags), directory)
    return train(Experiment(**resolved.fields, resolved=resolved), directory.path, True, {})
