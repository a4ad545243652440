"""Decides a run's settings, for the command line and Python alike.

Later layers win: the defaults, the preset, a config file, and flags or keywords. A run that is resumed takes the place
of the preset, which may have changed since it was trained.
"""

import ast
import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from acmekit import acme_compat, protocols, settings
from acmekit.builders import LearnerConfig, registry, schedules
from acmekit.builders.presets import FoundPreset, changed_defaults, find_preset
from acmekit.config_files import reading
from acmekit.config_files.calls import resolve_call
from acmekit.envs import NamedEnvironment
from acmekit.envs.factories import with_arguments
from acmekit.errors import UsageError
from acmekit.runs import RunDirectory
from acmekit.runs.config import FactoryRecord, RunConfig
from acmekit.runs.identity import short_name
from acmekit.runs.options import lasting
from acmekit.settings import spelled

DEFAULT_STEPS = 100_000
DEFAULT_UPDATES = 10_000

Factory = Callable[..., object]


@dataclasses.dataclass(frozen=True)
class Layer:
    """The settings from one source, each in its own type. Those that the source leaves open are missing."""

    agent: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    run: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """`steps`, `updates`, `seed` and the run's options."""
    environment_arguments: Mapping[str, object] = dataclasses.field(default_factory=dict)
    code: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The experiment's `wrappers`, `network_factory` and `environment_factory`."""

    def __or__(self, later: "Layer") -> "Layer":
        return Layer(
            {**self.agent, **later.agent},
            {**self.run, **later.run},
            {**self.environment_arguments, **later.environment_arguments},
            {**self.code, **later.code},
        )


class Sources(NamedTuple):
    """What a user asked for.

    Attributes:
        builder_class: The agent.
        environment: The environment's factory, without the layers' arguments.
        given: What the config file, the flags or the keywords say.
        preset: What the preset says.
        found: That preset's name and origin.
        sibling: Another seed of the same sweep, which a new run follows in place of today's defaults and preset.
    """

    builder_class: type
    environment: Factory
    given: Layer
    preset: Layer = Layer()
    found: FoundPreset = FoundPreset()
    sibling: RunConfig | None = None


class Resolved(NamedTuple):
    """What the sources come to.

    Attributes:
        sources: Those sources.
        fields: The arguments of `Experiment`.
        preset: The name of the preset with which the run begins, or began.
        run_shares: The schedules that follow the run's length.
    """

    sources: Sources
    fields: dict[str, Any]
    preset: str | None
    run_shares: list[str]


def read_sources(
    builder_class: type,
    environment: str | Factory,
    given: Mapping[str, object],
    run_fields: Mapping[str, settings.Field],
    use_preset: bool = True,
    config: str | os.PathLike[str] | None = None,
) -> Sources:
    """Finds the preset, reads the config file, and checks the name and the type of every value.

    Args:
        builder_class: The agent.
        environment: Its name, or else a factory, which has no preset.
        given: The flags or keywords. Like the other layers, they may include `env_arg`, `wrapper` and `network`.
        run_fields: The settings that every agent has.
        use_preset: Whether to look for a preset.
        config: The config file.
    """
    agent_fields = registry.config_fields(builder_class)
    found = FoundPreset()
    if use_preset and isinstance(environment, str):
        found = find_preset(builder_class, _preset_name(environment))
    in_file = reading.read_settings(Path(config).expanduser()) if config else {}
    from_file = _read_layer(in_file, agent_fields, run_fields, str(config))
    return Sources(
        builder_class=builder_class,
        environment=NamedEnvironment(environment) if isinstance(environment, str) else environment,
        given=from_file | _read_layer(given, agent_fields, run_fields, "the keywords"),
        preset=_read_layer(found.settings, agent_fields, run_fields, "the preset"),
        found=found,
    )


def run_of(builder_class: type, directory: RunDirectory | None) -> RunDirectory | None:
    """The directory, if it holds a run of this agent. Another agent is refused later, by its name."""
    if directory and directory.holds_run() and RunConfig.read(directory).builder.name == builder_class.__name__:
        return directory
    return None


def resolve(sources: Sources, resumed: RunDirectory | None = None) -> Resolved:
    """Lays the layers over each other. `resumed` is the run that is continued."""
    builder_class, given = sources.builder_class, sources.given
    saved = RunConfig.read(resumed) if resumed else None
    base = _base_layer(sources, saved)
    origin = saved or _run_at((base | given).run.get("init_from"))
    if origin and not saved:
        base |= Layer(_settings_of_weights(builder_class, origin))
    values = base | given

    steps_done = resumed.checkpoints.newest_step() if resumed else 0
    shares = _run_shares(sources, saved, _lengths(builder_class, values), steps_done)
    builder = registry.build(builder_class, {**values.agent, **shares})
    _require_own_unit(builder, given)
    _require_effect(builder, sources, values, base, origin)
    if origin:
        _require_as_trained(builder_class, given, origin)

    options = dict(values.run)
    arguments = values.environment_arguments
    fields = {
        "builder": builder,
        "environment_factory": with_arguments(sources.environment, arguments) if arguments else sources.environment,
        "max_num_actor_steps": options.pop("steps", DEFAULT_STEPS),
        "updates": options.pop("updates", None),
        "seed": options.pop("seed", 0),
        "wrappers": (),
        "network_factory": None,
        "options": {name: value for name, value in options.items() if name in given.run},
        "preset_options": {name: value for name, value in options.items() if name not in given.run},
        **values.code,
    }
    earlier = saved or sources.sibling
    return Resolved(sources, fields, earlier.preset if earlier else sources.found.name, list(shares))


def _base_layer(sources: Sources, saved: RunConfig | None) -> Layer:
    """What applies where the user says nothing. A resumed run's options and code are added when it is prepared."""
    if saved:
        recorded = _recorded_layer(sources.builder_class, saved)
        return dataclasses.replace(
            recorded,
            agent=recorded.agent or sources.preset.agent,  # A builder that keeps no `config` has recorded none.
            environment_arguments=_recorded_arguments(saved.environment, sources.environment),
        )
    if sibling := sources.sibling:
        # What the sibling was given, and this run is not, is as for any new run. The sweep then sees the difference.
        recorded = _recorded_layer(sources.builder_class, sibling)
        agent = {name: value for name, value in recorded.agent.items() if name not in sibling.given}
        run = {**recorded.run, **lasting(sibling.options)}
        preset = {name: value for name, value in sources.preset.agent.items() if name in sibling.given}
        return dataclasses.replace(sources.preset, agent=preset) | Layer(
            agent, {name: value for name, value in run.items() if name not in sibling.given}
        )
    return sources.preset


def _recorded_layer(builder_class: type, run: RunConfig) -> Layer:
    fields = registry.config_fields(builder_class)
    agent = {name: fields[name].parse(value) for name, value in run.builder.config.items() if name in fields}
    return Layer(agent, {"updates" if run.offline else "steps": run.steps, "seed": run.seed})


def _recorded_arguments(record: FactoryRecord, factory: Factory) -> dict[str, object]:
    """The arguments of a run's environment, if this factory is the same one, but for those that it has itself."""
    if isinstance(factory, NamedEnvironment) and record.name:
        is_same = short_name(factory.full_name()).startswith(short_name(record.name))  # It may lack the version.
        recorded, own = record.arguments if is_same else {}, factory.arguments
    else:
        recorded, own = ast.literal_eval(record.partial)[1] if record.partial else {}, getattr(factory, "keywords", {})
    return {name: value for name, value in recorded.items() if name not in own}


def _run_at(path: str | None) -> RunConfig | None:
    return RunConfig.read(RunDirectory(path)) if path and RunDirectory(path).holds_run() else None


def _settings_of_weights(builder_class: type, origin: RunConfig) -> dict[str, Any]:
    """The settings that shaped a run's weights. As over a preset, a default that a subclass has changed wins."""
    names = set(settings.marked(registry.config_fields(builder_class), "shapes_weights"))
    for ancestor in builder_class.__mro__:
        if ancestor.__name__ == origin.builder.name:
            names -= changed_defaults(builder_class, ancestor).keys()
    return {name: value for name, value in _recorded_layer(builder_class, origin).agent.items() if name in names}


def _lengths(builder_class: type, values: Layer, num_envs: int | None = None) -> schedules.RunLength:
    """How long a run with these values is."""
    if acme_compat.is_offline(builder_class):
        return schedules.RunLength(values.run.get("updates") or DEFAULT_UPDATES, updates_per_step=1)
    num_envs = values.run.get("num_envs") or num_envs or getattr(builder_class, "default_num_envs", 1)
    rate = schedules.updates_per_step(builder_class, values.agent, num_envs)
    return schedules.RunLength(values.run.get("steps", DEFAULT_STEPS), rate)


def _run_shares(
    sources: Sources, saved: RunConfig | None, length: schedules.RunLength, steps_done: int
) -> dict[str, int]:
    """The schedules that came from a preset, each with the same share of this run as of the one that it was for."""
    builder_class = sources.builder_class
    fields = registry.config_fields(builder_class)
    if earlier := saved or sources.sibling:
        tuned = _recorded_layer(builder_class, earlier) | Layer(run={"num_envs": earlier.options.num_envs})
        names = earlier.run_shares
    else:
        tuned = sources.preset | Layer(sources.found.overruled)
        names = settings.marked(fields, "schedule")
    tuned_length = _lengths(builder_class, tuned)
    shares = {}
    for name in names:
        is_from_preset = name in tuned.agent and (earlier is not None or name in sources.preset.agent)
        if is_from_preset and tuned.agent[name] and name not in sources.given.agent:
            unit = fields[name].metadata.get("schedule")
            shares[name] = schedules.rescaled(tuned.agent[name], unit, tuned_length, length, steps_done)
    return shares


def _require_own_unit(builder: protocols.Builder, given: Layer) -> None:
    if acme_compat.is_offline(builder) and "steps" in given.run:
        raise UsageError(
            f"{type(builder).__name__} is offline, so it takes no environment steps.\n"
            f"Give {spelled('updates')} in place of {spelled('steps')}."
        )


def _require_effect(
    builder: protocols.Builder, sources: Sources, values: Layer, base: Layer, origin: RunConfig | None
) -> None:
    """Refuses a setting that the user gave, and that nothing would read. A run's first command can be repeated."""
    fields, config = registry.config_fields(sources.builder_class), acme_compat.config_of(builder)
    recorded = _recorded_layer(sources.builder_class, origin).agent if origin else {}
    unused = config.unused_settings() if isinstance(config, LearnerConfig) else {}
    has_own_networks = values.code.get("network_factory", origin and origin.networks)
    for name, value in sources.given.agent.items():
        if name in recorded and value == recorded[name]:
            continue
        if has_own_networks and fields[name].metadata.get("default_networks_only"):
            raise UsageError(
                f"{name} shapes only the agent's default networks, so your own network would ignore it.\n"
                f"Leave out {spelled(name)}, and set it in the function that {spelled('network')} names."
            )
        if name in unused and value != base.agent.get(name, fields[name].default):
            raise UsageError(f"{name} has no effect {unused[name]}.\nChange that, or leave out {spelled(name)}.")


def _require_as_trained(builder_class: type, given: Layer, origin: RunConfig) -> None:
    recorded = _recorded_layer(builder_class, origin).agent
    for name in settings.marked(registry.config_fields(builder_class), "stays_with_weights"):
        if name in recorded and given.agent.get(name) not in (None, recorded[name]):
            raise UsageError(
                f"the saved weights work only with {name} {recorded[name]}, as they were trained so.\n"
                f"Leave out {spelled(name)}, or train from the start."
            )


def _read_layer(
    entries: Mapping[str, Any],
    agent_fields: Mapping[str, settings.Field],
    run_fields: Mapping[str, settings.Field],
    source: str,
) -> Layer:
    values = dict(entries)
    for name in values.keys() & agent_fields.keys() & {*run_fields, "wrapper", "network"}:
        raise UsageError(f"the config field {name} clashes with acmekit's own {spelled(name)}.\nRename the field.")
    arguments = values.pop("env_arg", None) or {}
    if source.lower().endswith((".yaml", ".yml", "preset")):
        arguments = reading.guess_type(arguments)
    if not isinstance(arguments, Mapping | None):
        raise UsageError(f"env_arg in {source} must hold names and values.")
    code: dict[str, Any] = {}
    if "wrapper" in values:
        code["wrappers"] = as_wrappers(values.pop("wrapper"))
    if "network" in values:
        code["network_factory"] = _as_function(values.pop("network"), "network")
    parsed = settings.parse_all(values, {**run_fields, **agent_fields}, source)
    agent = {name: parsed.pop(name) for name in agent_fields if name in parsed}
    return Layer(agent, parsed, dict(arguments or {}), code)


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


def _preset_name(environment: str) -> str:
    """What presets call an environment: its Gymnasium id, however that was spelled, or else its name."""
    spec = NamedEnvironment(environment).spec()
    return spec.id if spec else environment
