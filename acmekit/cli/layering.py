"""Turns the command line's `AGENT ENV [settings]` into an experiment."""

import argparse
import dataclasses
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from acmekit import acme_compat, settings
from acmekit.builders import registry
from acmekit.cli.parser import Parser
from acmekit.config_files import reading
from acmekit.errors import UsageError
from acmekit.runs import RunDirectory
from acmekit.runs.config import RunConfig
from acmekit.training import layering
from acmekit.training.experiment import RUN_FIELDS, Experiment

RUN_FLAGS = {
    name: field for name, field in RUN_FIELDS.items() if name != "callback_every"
}  # Only Python has callbacks.
WRAPPER_HELP = "Put around the environment, as module:Class or 'module:Class(key=value, ...)'. Repeat it for more."
_EPILOG = "A switch is turned off with --no-, as in --no-dueling. Name an agent before --help to list its settings."


class Request(NamedTuple):
    """What a command line asks for.

    Attributes:
        experiment: The agent and the environment, with their settings.
        options: The run's options that some layer set.
        arguments: The command line as argparse read it.
        preset: The name of the preset with which a new run begins.
        given: The settings that --config or a flag set.
        own: The values of the command's own settings.
        given_environment_arguments: The environment's arguments that --config or a flag set.
    """

    experiment: Experiment
    options: dict[str, Any]
    arguments: argparse.Namespace
    preset: str | None
    given: set[str]
    own: dict[str, Any]
    given_environment_arguments: dict[str, object]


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


def read_request(parser: Parser, arguments: Sequence[str], own: Mapping[str, settings.Field] | None = None) -> Request:
    """Reads a command line. `own` are settings that the command has for itself."""
    own = own or {}
    _add_flags(parser, own)
    if not arguments or arguments[0].startswith("-"):
        if not {"-h", "--help"} & set(arguments):
            parser.error("give AGENT and ENV first, as in: dqn CartPole-v1")
        parser.print_help()
        sys.exit(0)
    builder_class = registry.find(arguments[0])
    parser.add_settings(builder_class.__name__, registry.config_fields(builder_class))
    parsed, flags = parser.parse(arguments)
    own_values = {name: flags.pop(name) for name in own if name in flags}
    flags |= {name: getattr(parsed, name) for name in ("wrapper", "network") if name in parsed}
    flags["env_arg"] = dict(map(environment_argument, parsed.env_arg))

    sources = layering.read_sources(
        builder_class, parsed.environment, flags, RUN_FIELDS, use_preset=not parsed.no_preset, config=parsed.config
    )
    if parsed.sibling_run:
        sources = sources._replace(sibling=RunConfig.read(RunDirectory(parsed.sibling_run)))
    to_resume = RunDirectory(parsed.out) if getattr(parsed, "resume", False) and parsed.out else None
    resumed = layering.run_of(builder_class, to_resume)
    resolved = layering.resolve(sources, resumed)
    experiment = Experiment(**resolved.fields, resolved=resolved)
    return Request(
        experiment=experiment,
        options={**experiment.preset_options, **experiment.options},
        arguments=parsed,
        preset=None if resumed else resolved.preset,
        given={*sources.given.agent, *sources.given.run},
        own=own_values,
        given_environment_arguments=dict(sources.given.environment_arguments),
    )


def _add_flags(parser: Parser, own: Mapping[str, settings.Field]) -> None:
    """Adds the flags that are not the agent's."""
    unset = argparse.SUPPRESS
    parser.add_argument("--wrapper", action="append", default=unset, metavar="CLASS", help=WRAPPER_HELP)
    help_text = "Makes the networks from the environment's spec, as module:function or file.py:function."
    parser.add_argument("--network", default=unset, metavar="FUNCTION", help=help_text)
    parser.add_argument("--sibling-run", help=argparse.SUPPRESS)  # How a sweep adds a seed to those that it has.
    parser.add_settings(parser.prog.removeprefix("acmekit "), own)
    parser.add_settings("run", RUN_FLAGS)


def environment_argument(text: str) -> tuple[str, object]:
    """The name and the value in a KEY=VALUE of the command line."""
    key, equals, value = text.partition("=")
    if not (equals and key.strip()):
        raise UsageError(f"--env-arg takes KEY=VALUE, but it was given {text!r}.")
    value = value.strip()
    if value.startswith("(") and value.endswith(")"):
        value = f"[{value[1:-1]}]"
    try:
        parsed = reading.parse_yaml(value) if value.startswith(("[", "{", "'", '"')) else value
    except (ValueError, RecursionError, yaml.YAMLError):
        raise UsageError(f"cannot read the value of --env-arg {text!r:.80}.\nCheck its brackets and quotes.") from None
    return key.strip(), reading.guess_type(parsed)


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
