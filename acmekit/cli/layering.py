"""Turns `AGENT ENV [settings]` into an experiment, in layers: defaults, then the preset, then --config, then flags.

A run that is resumed or started from takes the place of the preset, which may have changed since it was trained.
"""

import argparse
import dataclasses
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from acmekit import acme_compat, settings
from acmekit.builders import registry
from acmekit.builders.presets import find_preset, without_overruled
from acmekit.cli import config_file
from acmekit.cli.parser import Parser
from acmekit.envs import NamedEnvironment
from acmekit.errors import UsageError
from acmekit.runs import RunDirectory
from acmekit.runs.config import RunConfig
from acmekit.runs.options import RunOptions
from acmekit.training import recording
from acmekit.training.experiment import Experiment

_EXPERIMENT_FIELDS = settings.describe(Experiment)
RUN_FIELDS = {
    "steps": _EXPERIMENT_FIELDS["max_num_actor_steps"]._replace(name="steps"),
    "updates": _EXPERIMENT_FIELDS["updates"],
    "seed": _EXPERIMENT_FIELDS["seed"],
    **settings.describe(RunOptions),
}
"""The settings that every agent has."""
# Agents that were written for the first release may have fields of these names.
_LATER_OPTIONS = frozenset({"name", "share_environment", "overlap", "compress_replay", "updates"})
_EPILOG = "A switch is turned off with --no-, as in --no-dueling. Name an agent before --help to list its settings."


class Request(NamedTuple):
    """What a command line asks for.

    Attributes:
        experiment: The agent and the environment, with their settings.
        options: The run's options that some layer set.
        arguments: The command line as argparse read it.
        preset: The name of the preset that was used.
        given: The settings that --config or a flag set.
        own: The values of the command's own settings.
        given_environment_arguments: The environment's arguments that --config or a flag set.
        preset_values: The preset's settings, whether or not a later layer replaced them.
    """

    experiment: Experiment
    options: dict[str, Any]
    arguments: argparse.Namespace
    preset: str | None
    given: set[str]
    own: dict[str, Any]
    given_environment_arguments: dict[str, object]
    preset_values: dict[str, Any]

    def given_options(self) -> dict[str, Any]:
        """The options without the preset's, which must not replace those that a run has saved."""
        return {name: value for name, value in self.options.items() if name in self.given}


def make_parser(command: str) -> Parser:
    """The parser of a command that begins with AGENT ENV. `read_request` adds the agent's flags to it."""
    parser = Parser(command, _EPILOG)
    parser.usage = f"acmekit {command} AGENT ENV [settings]"
    agents = ", ".join(sorted(registry.registered()))
    parser.add_argument("agent", metavar="AGENT", help=f"{agents}, package.module:Class or file.py:Class")
    parser.add_argument("environment", metavar="ENV", help="a Gymnasium id, package.module:factory or file.py:factory")
    parser.add_argument("--config", type=Path, metavar="FILE", help="Settings in YAML, TOML or JSON.")
    parser.add_argument(
        "--env-arg", action="append", default=[], metavar="KEY=VALUE", help="Passed to the environment."
    )
    parser.add_argument("--no-preset", action="store_true", help="Ignore the preset for this agent and environment.")
    return parser


def run_fields_beside(agent_fields: Collection[str]) -> dict[str, settings.Field]:
    """The settings that every agent has. An agent's own field keeps its flag from an option that came later."""
    taken = _LATER_OPTIONS.intersection(agent_fields)
    return {name: field for name, field in RUN_FIELDS.items() if name not in taken}


def read_request(parser: Parser, arguments: Sequence[str], own: Collection[str] = ()) -> Request:
    """Reads a command line. `own` names the settings that the command has added to the parser for itself."""
    if not arguments or arguments[0].startswith("-"):
        parser.add_settings("run", RUN_FIELDS)
        if not {"-h", "--help"} & set(arguments):
            parser.error("give AGENT and ENV first, as in: dqn CartPole-v1")
        parser.print_help()
        sys.exit(0)
    builder_class = registry.find(arguments[0])
    agent_fields = registry.config_fields(builder_class)
    parser.add_settings("run", run_fields_beside(agent_fields))
    parser.add_settings(builder_class.__name__, agent_fields)
    parsed, flags = parser.parse(arguments)
    own_values = {name: flags.pop(name) for name in own if name in flags}

    preset_name, preset = (
        (None, {}) if parsed.no_preset else find_preset(builder_class, _preset_name(parsed.environment))
    )
    from_file = config_file.read_settings(parsed.config) if parsed.config else {}
    preset_arguments = _pop_environment_arguments(preset, "the preset")
    given_arguments = _pop_environment_arguments(from_file, str(parsed.config))
    given_arguments |= dict(map(environment_argument, parsed.env_arg))
    preset_values = settings.parse_all(preset, RUN_FIELDS | agent_fields, "the preset")
    given_values = settings.parse_all(from_file, RUN_FIELDS | agent_fields, str(parsed.config)) | flags
    values = without_overruled(builder_class, preset_values, given_values) | given_values

    given = {*from_file, *flags}
    agent_values = {name: values.pop(name) for name in agent_fields if name in values}
    if resumed := _resumed_run(parsed, builder_class):
        agent_values |= _recorded_values(resumed, builder_class, agent_fields.keys() - given)
        preset_arguments = resumed.environment.arguments
    elif values.get("init_from") and (first := RunDirectory(values["init_from"])).holds_run():
        origin = RunConfig.read(first)
        agent_values |= _recorded_values(origin, builder_class, _settings_of_weights(builder_class) - given)
        if origin.environment.reference == NamedEnvironment(parsed.environment).full_name():
            arguments_then = origin.environment.arguments
            preset_arguments = {name: arguments_then[name] for name in preset_arguments if name in arguments_then}
    experiment = Experiment(
        builder=registry.build(builder_class, agent_values),
        environment_factory=NamedEnvironment(parsed.environment, preset_arguments | given_arguments),
        max_num_actor_steps=values.pop("steps", RUN_FIELDS["steps"].default),
        seed=values.pop("seed", RUN_FIELDS["seed"].default),
        updates=values.pop("updates", None),
    )
    return Request(experiment, values, parsed, preset_name, given, own_values, given_arguments, preset_values)


def _resumed_run(parsed: argparse.Namespace, builder_class: type) -> RunConfig | None:
    """The config of the run that --resume continues, if there is one of this agent."""
    if not (getattr(parsed, "resume", False) and parsed.out and RunDirectory(parsed.out).holds_run()):
        return None
    config = RunConfig.read(RunDirectory(parsed.out))
    return config if config.builder.name == builder_class.__name__ else None


def _settings_of_weights(builder_class: type) -> set[str]:
    """The settings that decide the shapes of the weights, or what they have learned to predict."""
    config_class = registry.config_class(builder_class)
    kinds = ("network_settings", "variant_settings", "settings_of_origin")
    return {name for kind in kinds for name in getattr(config_class, kind, ())}


def _recorded_values(run: RunConfig, builder_class: type, names: Collection[str]) -> dict[str, Any]:
    """The values that these settings had in a run. One that is newer than the run had its default."""
    recorded = recording.recorded_settings(run, registry.config_class(builder_class))
    values = {}
    for name, field in registry.config_fields(builder_class).items():
        if name in names:
            values[name] = field.parse(recorded[name]) if name in recorded else field.default
    return values


def _preset_name(environment: str) -> str:
    """What presets call an environment: its Gymnasium id, however that was spelled, or else its name."""
    spec = NamedEnvironment(environment).spec()
    return spec.id if spec else environment


def _pop_environment_arguments(layer: dict[str, Any], source: str) -> dict[str, object]:
    given = layer.pop("env_arg", None) or layer.pop("env_args", None) or {}
    if source.lower().endswith((".yaml", ".yml", "preset")):
        given = config_file.guess_type(given)
    if not isinstance(given, dict | None):
        raise UsageError(f"env_arg in {source} must hold names and values.")
    return given or {}


def environment_argument(text: str) -> tuple[str, object]:
    """The name and the value in a KEY=VALUE of the command line."""
    key, equals, value = text.partition("=")
    if not (equals and key.strip()):
        raise UsageError(f"--env-arg takes KEY=VALUE, but it was given {text!r}.")
    value = value.strip()
    if value.startswith("(") and value.endswith(")"):
        value = f"[{value[1:-1]}]"
    try:
        parsed = config_file.parse_yaml(value) if value.startswith(("[", "{", "'", '"')) else value
    except (ValueError, RecursionError, yaml.YAMLError):
        raise UsageError(f"cannot read the value of --env-arg {text!r:.80}.\nCheck its brackets and quotes.") from None
    return key.strip(), config_file.guess_type(parsed)


def apply_settings(experiment: Experiment, values: Mapping[str, Any]) -> tuple[Experiment, dict[str, Any]]:
    """The experiment with those of the values that are its own, and the rest, which are options of the run."""
    options = dict(values)
    builder = experiment.builder
    changes = {name: options.pop(name) for name in registry.config_fields(type(builder)) if name in options}
    if changes:
        builder = acme_compat.with_settings(builder, changes)
    steps = options.pop("steps", experiment.max_num_actor_steps)
    seed = options.pop("seed", experiment.seed)
    updates = options.pop("updates", experiment.updates)
    changed = dataclasses.replace(experiment, builder=builder, max_num_actor_steps=steps, seed=seed, updates=updates)
    return changed, options
