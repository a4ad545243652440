"""Turns `AGENT ENV [settings]` into an experiment: defaults, then the preset, then --config, then flags."""

import argparse
import dataclasses
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from acmekit import settings
from acmekit.builders import registry
from acmekit.builders.presets import find_preset
from acmekit.cli import config_file
from acmekit.cli.parser import Parser
from acmekit.envs import NamedEnvironment
from acmekit.errors import UsageError
from acmekit.launch import Experiment, RunOptions

_EXPERIMENT = settings.describe(Experiment)
RUN_FIELDS = {
    "steps": _EXPERIMENT["max_num_actor_steps"]._replace(name="steps"),
    "seed": _EXPERIMENT["seed"],
    **settings.describe(RunOptions),
}
_EPILOG = "A switch is turned off with --no-, as in --no-dueling. Name an agent before --help to list its settings."


class Request(NamedTuple):
    experiment: Experiment
    options: dict[str, Any]
    arguments: argparse.Namespace
    preset: str | None
    given: set[str]
    """The settings that --config or a flag set."""
    own: dict[str, Any]
    """The values of the command's own settings."""


def make_parser(command: str) -> Parser:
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


def read_request(parser: Parser, arguments: Sequence[str], own: Collection[str] = ()) -> Request:
    parser.add_settings("run", RUN_FIELDS)
    if not arguments or arguments[0].startswith("-"):
        if not {"-h", "--help"} & set(arguments):
            parser.error("give AGENT and ENV first, as in: dqn CartPole-v1")
        parser.print_help()
        sys.exit(0)
    builder_class = registry.find(arguments[0])
    fields = registry.config_fields(builder_class)
    parser.add_settings(builder_class.__name__, fields)
    parsed, flags = parser.parse(arguments)
    own_values = {name: flags.pop(name) for name in own if name in flags}

    preset_name, preset = (None, {}) if parsed.no_preset else find_preset(builder_class, parsed.environment)
    layers = [
        (preset, "the preset"),
        (config_file.read_settings(parsed.config) if parsed.config else {}, parsed.config),
    ]
    values: dict[str, Any] = {}
    env_arguments: dict[str, Any] = {}
    for layer, source in layers:
        env_arguments |= _file_env_arguments(layer, str(source))
        values |= settings.parse_all(layer, RUN_FIELDS | fields, str(source))
    given = {*layers[-1][0], *flags}
    values |= flags
    env_arguments |= dict(map(_env_argument, parsed.env_arg))

    experiment = Experiment(
        builder=registry.build(builder_class, {name: values.pop(name) for name in fields if name in values}),
        environment_factory=NamedEnvironment(parsed.environment, env_arguments),
        max_num_actor_steps=values.pop("steps", RUN_FIELDS["steps"].default),
        seed=values.pop("seed", 0),
    )
    return Request(experiment, values, parsed, preset_name, given, own_values)


def _file_env_arguments(layer: dict[str, Any], source: str) -> dict[str, Any]:
    given = layer.pop("env_arg", None) or layer.pop("env_args", None) or {}
    if not isinstance(given, dict):
        raise UsageError(f"env_arg in {source} must hold names and values.")
    return config_file.guess_type(given) if source.lower().endswith((".yaml", ".yml", "preset")) else given


def _env_argument(text: str) -> tuple[str, Any]:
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


def with_settings(experiment: Experiment, values: dict[str, Any]) -> Experiment:
    """Applies, and removes from `values`, those that belong to the experiment rather than to the run's options."""
    builder = experiment.builder
    if changes := {name: values.pop(name) for name in registry.config_fields(type(builder)) if name in values}:
        builder = type(builder)(dataclasses.replace(builder.config, **changes))
    steps, seed = values.pop("steps", experiment.max_num_actor_steps), values.pop("seed", experiment.seed)
    return dataclasses.replace(experiment, builder=builder, max_num_actor_steps=steps, seed=seed)
