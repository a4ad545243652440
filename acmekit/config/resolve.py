"""Decides a run's settings: for the command line and Python, and for new and resumed runs.

Later layers win: the defaults, the preset, the config file, and the flags or keywords. A run that is resumed takes the
place of the preset, which may have changed since it was trained.
"""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from acmekit import acme_compat, protocols, settings
from acmekit.builders import LearnerConfig, registry, stacks
from acmekit.builders.stacks import WrapperClass
from acmekit.config import code_records, layers, presets
from acmekit.config.layers import DEFAULT_STEPS, OPTION_FIELDS, Factory, Layer, parse_layer, read_layer
from acmekit.config.presets import Preset
from acmekit.envs import NamedEnvironment
from acmekit.envs.factories import with_arguments
from acmekit.errors import UsageError
from acmekit.replay.reverb.loading import NOT_INSTALLED, has_reverb
from acmekit.runs import RunDirectory
from acmekit.runs.options import DEFAULT_HELD_OUT, RunOptions
from acmekit.runs.record import FactoryRecord, RunRecord, short_name
from acmekit.settings import spelled
from acmekit.types import Counts

_log = logging.getLogger(__name__)


class Sources(NamedTuple):
    """What a user asked for.

    Attributes:
        builder_class: The agent.
        environment: The environment's factory, without the layers' arguments. An offline agent may have none.
        preset: The preset for that agent and environment.
        file: What the config file says.
        given: What the flags or keywords say.
        by_hand: Whether the experiment was put together from its parts, so that only its options are left open.
        agent_wrappers: What `--with` puts around the agent, innermost first.
    """

    builder_class: type
    environment: Factory | None
    preset: Preset = Preset()
    file: Layer = Layer()
    given: Layer = Layer()
    by_hand: bool = False
    agent_wrappers: tuple[WrapperClass, ...] = ()

    @property
    def fields(self) -> dict[str, settings.Field]:
        """The settings of the agent and of its wrappers."""
        return registry.config_fields(self.builder_class, self.agent_wrappers)

    @property
    def explicit(self) -> Layer:
        """The config file's settings and, over them, the flags' or keywords'."""
        return self.file | self.given


class Resolved(NamedTuple):
    """What the sources come to.

    Attributes:
        sources: Those sources.
        values: All the layers together, without the defaults.
        fields: The arguments of `Experiment`, but for those in `saved_code`.
        options: The run's options, which are not yet checked.
        preset: The name of the preset with which the run begins, or began.
        run_shares: The schedules that follow the run's length.
        weights_from: The run whose weights training goes on with: the resumed one, or that of `init_from`.
        kept_for_weights: The settings that stay as those weights were trained, where the builder had other values.
        saved_code: For each argument of `Experiment` that is inherited from a run, a function that imports it.
    """

    sources: Sources
    values: Layer
    fields: dict[str, Any]
    options: RunOptions
    preset: str | None
    run_shares: list[str]
    weights_from: RunDirectory | None
    kept_for_weights: dict[str, object]
    saved_code: dict[str, Callable[[], object]]


def read_sources(
    builder_class: type,
    environment: str | Factory | None,
    flags: Mapping[str, object],
    use_preset: bool = True,
    config: str | os.PathLike[str] | None = None,
) -> Sources:
    """Finds the preset, reads the config file, and checks the name and the type of every value.

    Args:
        builder_class: The agent.
        environment: Its name, or else a factory, which has no preset.
        flags: The values of the flags or keywords, by the flags' names.
        use_preset: Whether to look for a preset.
        config: The config file.
    """
    has_preset = use_preset and isinstance(environment, str)
    preset = presets.find_preset(builder_class, str(environment)) if has_preset else Preset()
    agent_wrappers = layers.choose_agent_wrappers(flags.get("with"), config)
    return Sources(
        builder_class,
        NamedEnvironment(environment) if isinstance(environment, str) else environment,
        preset=presets.with_run_shares(preset, agent_wrappers),
        file=read_layer(builder_class, config, agent_wrappers),
        given=parse_layer(builder_class, flags, "the keywords", agent_wrappers),
        agent_wrappers=agent_wrappers,
    )


def resolve(sources: Sources, saved: RunDirectory | None = None) -> Resolved:
    """Lays the preset or the `saved` run, the file and the given settings over each other.

    `Experiment.from_preset` calls this before it is known which run will be resumed, or under which launcher. So all
    that depends on the launch is refused, imported or logged only by `for_launch`.
    """
    explicit = sources.explicit
    record = RunRecord.read(saved) if saved else None
    base = _base(sources, record)

    # A new run that starts from another's weights inherits the settings that shaped them.
    init_from = (base.settings | explicit).options.get("init_from")
    has_own_weights = saved and saved.checkpoints.folder.exists()
    weights_from = RunDirectory(init_from) if init_from and not has_own_weights else saved
    trained = RunRecord.read(weights_from) if weights_from and weights_from.holds_run() else None
    inherited = base.settings
    if trained and not (saved or sources.by_hand):
        inherited |= Layer(agent=_settings_of_weights(sources.builder_class, trained))
    values = inherited | explicit

    done = saved.checkpoints.newest_counts() if saved else Counts()
    schedules = presets.rescaled_schedules(sources.builder_class, base, values, done, sources.agent_wrappers)
    schedules = {name: length for name, length in schedules.items() if name not in explicit.agent}
    builder = _build(sources, {**values.agent, **schedules})
    lengths = [name for name in ("steps", "updates") if explicit.run.get(name)]
    require_own_unit(builder, lengths, steps_name="steps")
    _require_effect(builder, sources, inherited, record or trained)

    arguments = values.environment_arguments
    environment = sources.environment
    if environment is None:
        require_no_need_of_environment(builder, bool(arguments))
    elif arguments:
        environment = with_arguments(environment, arguments)
    environment = values.code.get("environment_factory", environment)  # One that was put in is used as it is.
    kept = {}
    if trained:
        environment = environment_as_trained(environment, trained)
        kept = settings_as_trained(builder, trained, "stays_with_weights")
        _require_none_given(kept, explicit)

    options = _completed_options(builder, values.options, explicit, is_resumed=saved is not None)
    if environment is None and options.held_out is None:
        options = dataclasses.replace(options, held_out=DEFAULT_HELD_OUT)

    return Resolved(
        sources=sources,
        values=values,
        fields={
            "builder": registry.copy_with_settings(builder, kept),
            "environment_factory": environment,
            "max_num_actor_steps": values.run.get("steps", DEFAULT_STEPS),
            "updates": values.run.get("updates"),
            "seed": values.run.get("seed", 0),
            "wrappers": values.code.get("wrappers", ()),
            "network_factory": values.code.get("network_factory"),
            "eval_environment_factory": values.code.get("eval_environment_factory"),
            "options": explicit.options,
        },
        options=options,
        preset=base.name,
        run_shares=list(schedules),
        weights_from=weights_from,
        kept_for_weights=kept,
        saved_code=_saved_code(sources, type(stacks.unwrap(builder).agent), saved, values),
    )


def for_launch(resolved: Resolved) -> dict[str, Any]:
    """The arguments of `Experiment` for a run that starts now. It refuses settings that cannot work on this machine."""
    resolved.options.check()
    _require_engine(resolved.fields["builder"], resolved.options)
    fields = resolved.fields | {name: load() for name, load in resolved.saved_code.items()}
    if resolved.weights_from and str(resolved.weights_from) == resolved.options.init_from:
        resolved.weights_from.required_checkpoint()
    warn_of_kept_settings(resolved.kept_for_weights, resolved.weights_from)
    return fields


def _base(sources: Sources, saved: RunRecord | None) -> Preset:
    """What applies where the user says nothing: the preset or, in its place, the run that is resumed."""
    preset = sources.preset
    if saved is None:
        return Preset(settings=Layer(options=preset.settings.options)) if sources.by_hand else preset
    options = _inherited_options(saved.options, sources.explicit.options)
    if sources.by_hand:
        return Preset(saved.preset, Layer(options=options))
    recorded = presets.preset_of_run(sources.builder_class, saved, sources.agent_wrappers)
    layer = Layer(
        agent=recorded.settings.agent or preset.settings.agent,  # A builder that keeps no `config` has recorded none.
        run=recorded.settings.run,
        options=options,
        environment_arguments=_recorded_arguments(saved.environment, sources.environment),
    )
    return recorded._replace(settings=layer)


def _build(sources: Sources, values: Mapping[str, object]) -> protocols.Builder:
    """The builder with these settings. One that the user has made keeps whatever else its constructor was given."""
    own = sources.given.code.get("builder")
    if own is not None and sources.by_hand:
        return own
    built = registry.build(sources.builder_class, values, sources.agent_wrappers)
    return built if own is None else registry.copy_with_settings(own, changed_settings(own, built))


def changed_settings(old: protocols.Builder, new: protocols.Builder) -> dict[str, object]:
    """The new builder's value of each setting in which two builders with one kind of config differ."""
    before = registry.settings_of(old)
    return {name: value for name, value in registry.settings_of(new).items() if value != before[name]}


def _recorded_arguments(record: FactoryRecord, factory: Factory | None) -> dict[str, object]:
    """The arguments of a run's environment, if this factory is the same one, but for those that it has itself."""
    if isinstance(factory, NamedEnvironment) and record.name:
        is_same = short_name(factory.full_name()).startswith(short_name(record.name))  # It may lack the version.
        recorded = record.arguments if is_same else {}
        own = factory.arguments
    else:
        _, recorded = record.partial_arguments()
        own = getattr(factory, "keywords", {})
    return {name: value for name, value in recorded.items() if name not in own}


def _inherited_options(saved: RunOptions, given: Mapping[str, object]) -> dict[str, Any]:
    """What a resumed run keeps of its options: all but those that belong to another launcher or engine."""
    options = saved.inherited_on_resume()
    if saved.leaves_reverb(given):
        options |= {"launcher": "single", "replay": "memory"}
    elif saved.launcher == "manual":  # It would wait for nodes that nobody has started.
        options["launcher"] = "single"
    launcher = given.get("launcher", options["launcher"])
    if launcher != saved.launcher:
        options |= {"ray_address": None, "address": None, "overlap": True, "act_on": "auto"}
    if launcher in ("single", "compiled") and not saved.is_one_process:
        options |= {"num_actors": 1, "lockstep": False}
    if launcher == "compiled":
        options |= {"replay": "memory", "env_workers": 0, "compress_replay": False, "share_environment": False}
    return settings.parse_all(options, OPTION_FIELDS, "config.json")


def _completed_options(
    builder: protocols.Builder, values: Mapping[str, Any], explicit: Layer, is_resumed: bool
) -> RunOptions:
    """The options, with the engine and the number of environments that the builder or the launcher calls for."""
    options, traits = RunOptions(**values), acme_compat.traits_of(builder)
    prefers_reverb = traits.needs_reverb or (options.launcher == "launchpad" and not is_resumed)
    is_on_reverb = prefers_reverb and "replay" not in explicit.options and has_reverb()
    # Unless the user insists on it, a run is compiled only once its environment and its agent have been looked at.
    may_stay_on_host = options.launcher == "compiled" and "launcher" not in explicit.options
    launcher = "single" if may_stay_on_host else options.launcher
    return dataclasses.replace(
        options,
        launcher=launcher,
        replay="reverb" if is_on_reverb and launcher != "compiled" else options.replay,
        num_envs=options.num_envs or (1 if options.share_environment else traits.default_num_envs),
        init_from=options.init_from and str(RunDirectory(options.init_from)),
    )


def _saved_code(
    sources: Sources, builder_class: type, saved: RunDirectory | None, values: Layer
) -> dict[str, Callable[[], object]]:
    """The wrappers, networks and evaluation environment that a run inherits, each as a function that imports it."""
    if saved and not sources.by_hand:
        roles = ("wrappers", "network_factory", "eval_environment_factory")
        return {role: functools.partial(load_saved, saved, role) for role in roles if role not in values.code}
    init_from = values.options.get("init_from")
    if not init_from or values.code.get("network_factory"):
        return {}
    # The weights of `init_from` would fit no other networks than its own.
    origin = saved or RunDirectory(init_from)
    load = functools.partial(saved_network_factory, origin, builder_class, must_be_unedited=not saved)
    return {"network_factory": load}


def load_saved(directory: RunDirectory, role: str) -> Any:
    """Imports what a run has recorded for an argument of `Experiment`, such as "wrappers". None if it had none."""
    run = RunRecord.read(directory)
    if role == "agent_wrappers":
        return tuple(code_records.load(wrapper, "agent's wrapper", directory) for wrapper in run.agent_wrappers)
    if role == "wrappers":
        return tuple(code_records.load(wrapper, "wrapper", directory) for wrapper in run.wrappers)
    record = {
        "builder": run.builder,
        "environment_factory": run.environment if run.has_environment else None,
        "eval_environment_factory": run.eval_environment,
        "network_factory": run.networks,
    }[role]
    return record and code_records.load(record, role, directory)


def saved_network_factory(directory: RunDirectory, builder_class: type, must_be_unedited: bool = False) -> Any:
    """Imports the run's own network factory, if it is a run of this agent and has one that can be imported."""
    run = RunRecord.read(directory)
    if run.builder.name != builder_class.__name__ or run.networks is None:
        return None
    if must_be_unedited:
        code_records.require_unedited_networks(run.networks, directory)
    return code_records.load(run.networks, "network_factory", directory) if run.networks.reference else None


def _settings_of_weights(builder_class: type, trained: RunRecord) -> dict[str, Any]:
    """The settings that shaped a run's weights. As over a preset, a default that a subclass has changed wins."""
    names = set(settings.marked(registry.config_fields(builder_class), "shapes_weights"))
    for ancestor in builder_class.__mro__:
        if code_records.is_record_of(trained.builder, ancestor):
            names -= presets.changed_defaults(builder_class, ancestor).keys()
            break
    return presets.recorded_values(registry.config_fields(builder_class), trained, names)


def settings_as_trained(builder: protocols.Builder, trained: RunRecord, mark: str) -> dict[str, object]:
    """A run's value of each setting with this mark, such as "shapes_weights", for which the builder has another."""
    fields = registry.fields_of(builder)
    recorded = presets.recorded_values(fields, trained, settings.marked(fields, mark))
    own = registry.recorded_settings(builder)
    return {name: value for name, value in recorded.items() if value != fields[name].parse(own[name])}


def warn_of_kept_settings(kept: Mapping[str, object], weights_from: RunDirectory | None) -> None:
    """Says which of a builder's settings a run's weights have overruled."""
    for name, value in kept.items():
        _log.warning(f"{name} stays {value}, as the weights in {weights_from} were trained so")


def environment_as_trained(factory: Factory | None, trained: RunRecord) -> Factory | None:
    """The factory, without Atari's preprocessing if the run was trained on whole frames."""
    if isinstance(factory, NamedEnvironment) and not trained.environment.preprocess:
        return dataclasses.replace(factory, preprocess=False)
    return factory


def require_own_unit(builder: protocols.Builder, given: Collection[str], steps_name: str) -> None:
    """Refuses a run's length in steps for an offline agent, and in updates for any other. `given` has their names."""
    name, steps, updates = type(stacks.unwrap(builder).agent).__name__, spelled(steps_name), spelled("updates")
    is_offline = acme_compat.traits_of(builder).offline
    if is_offline and steps_name in given:
        raise UsageError(f"{name} is offline, so it takes no environment steps.\nGive {updates} in place of {steps}.")
    if not is_offline and "updates" in given:
        raise UsageError(f"{updates} is for offline agents, and {name} is not one.\nGive {steps} in its place.")


def require_no_need_of_environment(builder: protocols.Builder, configures_one: bool) -> None:
    """Refuses to do without an environment if the agent is online, or if wrappers or arguments were given for one."""
    if not acme_compat.traits_of(builder).offline:
        raise UsageError(
            f"{type(builder).__name__} learns by acting, so it needs an environment.\n"
            "Name one after the agent, such as CartPole-v1. Only offline agents, such as bc, do without."
        )
    if configures_one:
        raise UsageError(
            "there is no environment for the wrappers, arguments or evaluation environment that were given.\n"
            "Name one after the agent, or leave those out."
        )


def _require_effect(builder: protocols.Builder, sources: Sources, base: Layer, earlier: RunRecord | None) -> None:
    """Refuses a setting that the user gave, and that nothing would read. A run's first command can be repeated."""
    explicit, fields = sources.explicit, sources.fields
    config = acme_compat.config_of(builder)
    recorded = presets.recorded_values(fields, earlier, explicit.agent) if earlier else {}
    unused = config.unused_settings() if isinstance(config, LearnerConfig) else {}
    has_own_networks = (base | explicit).code.get("network_factory", earlier and earlier.networks)
    for name, value in explicit.agent.items():
        if name in recorded and value == recorded[name]:
            continue
        if has_own_networks and fields[name].metadata.get("default_networks_only"):
            raise UsageError(
                f"{name} shapes only the agent's default networks, so your own network would ignore it.\n"
                f"Leave out {spelled(name)}, and set it in the function that {spelled('network')} names."
            )
        if name in unused and value != base.agent.get(name, fields[name].default):
            raise UsageError(f"{name} has no effect {unused[name]}.\nChange that, or leave out {spelled(name)}.")


def _require_none_given(kept_for_weights: Mapping[str, object], explicit: Layer) -> None:
    """Refuses another value than the weights need if the user gave it. A builder's own is only overruled."""
    for name, value in kept_for_weights.items():
        if explicit.agent.get(name) is not None:
            raise UsageError(
                f"the saved weights work only with {name} {value}, as they were trained so.\n"
                f"Leave out {spelled(name)}, or train from the start."
            )


def _require_engine(builder: protocols.Builder, options: RunOptions) -> None:
    if acme_compat.traits_of(builder).needs_reverb and options.replay != "reverb":
        cause = f"{type(builder).__name__} says needs_reverb = True"
        if not has_reverb():
            raise UsageError(f"{cause}, but {NOT_INSTALLED}.\nInstall acmekit on one of those.")
        if options.launcher == "compiled":
            raise UsageError(f"{cause}, so it cannot be compiled.\nLeave out --launcher compiled.")
        raise UsageError(f"{cause}, so it cannot run on the memory engine.\nLeave out --replay memory.")
