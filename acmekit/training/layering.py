"""Puts an experiment's settings together, in layers: the defaults, the preset, a config file, and flags or keywords.

A run that is resumed or started from takes the place of the preset, which may have changed since it was trained.
"""

import logging
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from acmekit import settings
from acmekit.builders import registry
from acmekit.builders.presets import FoundPreset, find_preset, without_overruled
from acmekit.config_files import reading
from acmekit.config_files.calls import resolve_call
from acmekit.envs import NamedEnvironment
from acmekit.envs.factories import with_arguments
from acmekit.errors import UsageError
from acmekit.runs import RunDirectory
from acmekit.runs.config import RunConfig

_log = logging.getLogger(__name__)

Factory = Callable[..., object]


class Layered(NamedTuple):
    """What the layers come to.

    Attributes:
        fields: The arguments of `Experiment`. It has `wrappers` and `network_factory` only if a layer names them.
        options: The run's options that some layer set.
        preset: The name of the preset that was used.
        preset_values: The preset's settings, whether or not a later layer replaced them.
        given: The settings that the config file, a flag or a keyword set.
        given_environment_arguments: The environment's arguments that those set.
    """

    fields: dict[str, Any]
    options: dict[str, Any]
    preset: str | None
    preset_values: dict[str, Any]
    given: set[str]
    given_environment_arguments: dict[str, object]


class _Layer(NamedTuple):
    values: dict[str, Any]
    environment_arguments: dict[str, object]
    code: dict[str, Any]
    """The `wrappers` and the `network_factory`, if it names them."""


def combine(
    builder_class: type,
    environment: str | Factory,
    given: Mapping[str, object],
    run_fields: Mapping[str, settings.Field],
    use_preset: bool = True,
    config: str | os.PathLike[str] | None = None,
    resumed: RunConfig | None = None,
) -> Layered:
    """Lays the layers over each other.

    Args:
        builder_class: The agent.
        environment: Its name, or else a factory, which has no preset.
        given: The last layer. Like the others, it may have `env_arg`, `wrapper` and `network` beside its settings.
        run_fields: The settings that every agent has.
        use_preset: Whether to look for a preset.
        config: The config file.
        resumed: The run that is continued.
    """
    agent_fields = registry.config_fields(builder_class)
    fields = {**run_fields, **agent_fields}
    found = FoundPreset(None, {})
    if use_preset and isinstance(environment, str):
        found = find_preset(builder_class, _preset_name(environment))
    preset = _read_layer(found.settings, fields, "the preset")
    from_file = _read_layer(reading.read_settings(Path(config).expanduser()) if config else {}, fields, str(config))
    last = _read_layer(given, fields, "the keywords")

    given_values = from_file.values | last.values
    given_arguments = from_file.environment_arguments | last.environment_arguments
    code = preset.code | from_file.code | last.code
    values = without_overruled(builder_class, preset.values, given_values)
    if code.get("network_factory"):
        values = _for_own_networks(builder_class, values, given_values)
    values |= given_values

    agent_values = {name: values.pop(name) for name in agent_fields if name in values}
    preset_arguments = preset.environment_arguments
    if resumed:
        agent_values |= _recorded_values(resumed, builder_class, agent_fields.keys() - given_values.keys())
        preset_arguments = resumed.environment.arguments
    elif values.get("init_from") and (first := RunDirectory(values["init_from"])).holds_run():
        origin = RunConfig.read(first)
        names = _settings_of_weights(builder_class) - given_values.keys()
        agent_values |= _recorded_values(origin, builder_class, names)
        if isinstance(environment, str) and origin.environment.reference == NamedEnvironment(environment).full_name():
            arguments_then = origin.environment.arguments
            preset_arguments = {name: arguments_then[name] for name in preset_arguments if name in arguments_then}

    factory = NamedEnvironment(environment) if isinstance(environment, str) else environment
    arguments = preset_arguments | given_arguments
    experiment = {
        "builder": registry.build(builder_class, agent_values),
        "environment_factory": with_arguments(factory, arguments) if arguments else factory,
        "max_num_actor_steps": values.pop("steps", run_fields["steps"].default),
        "seed": values.pop("seed", run_fields["seed"].default),
        "updates": values.pop("updates", None),
    }
    return Layered(
        fields=experiment | code,
        options=values,
        preset=found.name,
        preset_values=preset.values,
        given=set(given_values),
        given_environment_arguments=given_arguments,
    )


def _read_layer(entries: Mapping[str, Any], fields: Mapping[str, settings.Field], source: str) -> _Layer:
    values = dict(entries)
    arguments = values.pop("env_arg", None) or values.pop("env_args", None) or {}
    if source.lower().endswith((".yaml", ".yml", "preset")):
        arguments = reading.guess_type(arguments)
    if not isinstance(arguments, Mapping | None):
        raise UsageError(f"env_arg in {source} must hold names and values.")
    code: dict[str, Any] = {}
    if "wrapper" in values and "wrapper" not in fields:  # An agent's own setting keeps its name.
        code["wrappers"] = as_wrappers(values.pop("wrapper"))
    if "network" in values and "network" not in fields:
        code["network_factory"] = _as_function(values.pop("network"), "network")
    return _Layer(settings.parse_all(values, fields, source), dict(arguments or {}), code)


def as_wrappers(given: object) -> tuple[Factory, ...]:
    """Wrappers, given as one or a list of them. Each is a class, a function, or text that names one."""
    entries = given if isinstance(given, list | tuple) else [given]
    wrappers = [_as_function(entry, "wrapper") for entry in entries]
    return tuple(wrapper for wrapper in wrappers if wrapper is not None)


def _as_function(given: object, what: str) -> Factory | None:
    if given is None or (isinstance(given, str) and given.strip().lower() in settings.NOTHING):
        return None
    if isinstance(given, str):
        return resolve_call(given, what)
    if not callable(given):
        raise UsageError(
            f"a {what} must be a function, a class, or text such as 'module:name(key=value)', but it is {given!r:.80}."
        )
    return given


def _for_own_networks(builder_class: type, preset: dict[str, Any], given: Collection[str]) -> dict[str, Any]:
    """A preset's values without the variant that they choose, which may need particular networks, as CrossQ does."""
    config_class = registry.config_class(builder_class)
    if "hidden_sizes" in given:
        _log.warning("hidden_sizes shapes only the agent's default networks, so your own network does not follow it")
    return {name: value for name, value in preset.items() if name not in getattr(config_class, "variant_settings", ())}


def _settings_of_weights(builder_class: type) -> set[str]:
    """The settings that decide the shapes of the weights, or what they have learned to predict."""
    config_class = registry.config_class(builder_class)
    kinds = ("network_settings", "variant_settings", "settings_of_origin")
    return {name for kind in kinds for name in getattr(config_class, kind, ())}


def _recorded_values(run: RunConfig, builder_class: type, names: Collection[str]) -> dict[str, Any]:
    """The values that these settings had in a run. One that is newer than the run had its default."""
    recorded = run.builder.config
    values = {}
    for name, field in registry.config_fields(builder_class).items():
        if name in names:
            values[name] = field.parse(recorded[name]) if name in recorded else field.default
    return values


def _preset_name(environment: str) -> str:
    """What presets call an environment: its Gymnasium id, however that was spelled, or else its name."""
    spec = NamedEnvironment(environment).spec()
    return spec.id if spec else environment
