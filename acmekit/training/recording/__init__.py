"""Writes an experiment down as a `RunConfig`, and builds it again from one."""

import dataclasses
import json
import logging
import platform
from collections.abc import Callable

from acmekit import acme_compat, settings, specs
from acmekit._version import VERSION
from acmekit.builders import registry
from acmekit.envs import NamedEnvironment, Spaces
from acmekit.envs.team_spaces import spaces_from_json
from acmekit.errors import UsageError
from acmekit.runs import RunDirectory, changes
from acmekit.runs.config import FactoryRecord, RunConfig
from acmekit.runs.identity import Aspect, Difference, Identity
from acmekit.runs.options import Options
from acmekit.system.libraries import installed_version
from acmekit.training import provenance
from acmekit.training.context import RunContext
from acmekit.training.experiment import Experiment
from acmekit.training.recording import code_records

_log = logging.getLogger(__name__)

_LIBRARIES = ("dm-acme", "dm-reverb", "tensorflow-cpu", "jax", "dm-haiku", "optax", "numpy", "gymnasium")


def describe(context: RunContext) -> RunConfig:
    """The config of a run, exactly as it will read back from its file."""
    experiment, directory = context.experiment, context.directory
    versions: dict[str, str | None] = {"python": platform.python_version(), "acmekit": VERSION}
    versions.update({name: installed_version(name) for name in _LIBRARIES})
    option_values = dataclasses.asdict(context.options)
    option_values["num_envs"] = context.num_envs
    config = RunConfig(
        builder=code_records.of_builder(experiment.builder, directory),
        environment=code_records.of_factory(experiment.environment_factory, directory),
        eval_environment=_optional_record(experiment.eval_environment_factory, directory),
        networks=_optional_record(experiment.network_factory, directory),
        steps=experiment.budget,
        seed=experiment.seed,
        options=Options(**option_values),
        spaces=context.spaces.to_json(),
        specs=specs.in_words(context.spaces.environment_spec()),
        versions=versions,
        offline=experiment.is_offline,
        wrappers=[code_records.of_wrapper(wrapper, directory) for wrapper in experiment.wrappers],
        **provenance.describe(experiment),
    )
    return _as_read_back(config)


def _as_read_back(config: RunConfig) -> RunConfig:
    return RunConfig.from_json(json.loads(json.dumps(config.to_json(), default=repr)))


def _optional_record(factory: Callable[..., object] | None, directory: RunDirectory) -> FactoryRecord | None:
    return code_records.of_factory(factory, directory) if factory else None


def spaces_of(config: RunConfig) -> Spaces:
    """The spaces of the environment that a run trained on."""
    return spaces_from_json(config.spaces)


def rebuild(directory: RunDirectory, needs_environment: bool = True, warn: bool = True) -> Experiment:
    """The experiment that a run recorded. This imports the code that it references.

    Args:
        directory: The run.
        needs_environment: Whether to load its environments too.
        warn: Whether to warn of code that has changed since.
    """
    config = RunConfig.read(directory)
    builder_class = code_records.load(config.builder, "builder", directory)
    values = settings.parse_all(config.builder.config, registry.config_fields(builder_class), "config.json")

    environment_factory: Callable[..., object] = _no_environment
    eval_factory = network_factory = None
    if needs_environment:
        environment_factory = code_records.load(config.environment, "environment_factory", directory)
        if config.eval_environment:
            eval_factory = code_records.load(config.eval_environment, "eval_environment_factory", directory)
    if config.networks:
        network_factory = code_records.load(config.networks, "network_factory", directory)
    experiment = Experiment(
        builder=registry.build(builder_class, values),
        environment_factory=environment_factory,
        max_num_actor_steps=Experiment.max_num_actor_steps if config.offline else config.steps,
        updates=config.steps if config.offline else None,
        seed=config.seed,
        network_factory=network_factory,
        eval_environment_factory=eval_factory,
        wrappers=saved_wrappers(directory) if needs_environment else (),
    )
    if warn:
        changes.warn_of_changed_code(config, _with_code_of(experiment, config, directory, needs_environment))
    return experiment


def saved_network_factory(directory: RunDirectory, builder_class: type) -> Callable[..., object] | None:
    """The run's own network factory, if it is a run of this agent and has one that can be imported."""
    config = RunConfig.read(directory)
    if config.builder.name == builder_class.__name__ and config.networks and config.networks.reference:
        return code_records.load(config.networks, "network_factory", directory)
    return None


def saved_wrappers(directory: RunDirectory) -> list[Callable[..., object]]:
    """The run's wrappers. This imports them."""
    return [code_records.load(wrapper, "wrapper", directory) for wrapper in RunConfig.read(directory).wrappers]


def _no_environment(seed: int) -> None:
    raise UsageError("this experiment was loaded without its environment.")


def _with_code_of(
    experiment: Experiment, saved: RunConfig, directory: RunDirectory, with_environments: bool
) -> RunConfig:
    """A run's config, with the records of this experiment's builder and networks, and perhaps its environments."""
    now = dataclasses.replace(
        saved,
        builder=code_records.of_builder(experiment.builder, directory),
        networks=_optional_record(experiment.network_factory, directory),
    )
    if not with_environments:
        return now
    return dataclasses.replace(
        now,
        environment=code_records.of_factory(experiment.environment_factory, directory),
        eval_environment=_optional_record(experiment.eval_environment_factory, directory),
        wrappers=[code_records.of_wrapper(wrapper, directory) for wrapper in experiment.wrappers],
    )


def warn_of_differences(experiment: Experiment, directory: RunDirectory, with_environments: bool) -> None:
    """Says how an experiment that is given with a run's weights differs from the one that trained them."""
    saved = RunConfig.read(directory)
    now = _as_read_back(_with_code_of(experiment, saved, directory, with_environments))
    old, new = Identity.of(saved), Identity.of(now)
    differences = old.differences(new, Aspect.AGENT) or old.differences(new, Aspect.ENVIRONMENT, Aspect.SETTINGS)
    if (old.networks is None) != (new.networks is None):
        differences.append(Difference("network", old.networks, new.networks))
    for name, then, given in differences:
        _log.warning(f"{directory} was trained with {name} {then}, but this experiment has {given}")
    changes.warn_of_changed_code(saved, now)


def as_trained(experiment: Experiment, origin: RunDirectory, mark: str = "stays_with_weights") -> Experiment:
    """The experiment, with the settings that the weights of the run in `origin` cannot do without.

    Those have this mark. Weights that are only played need all that are marked "shapes_weights".
    """
    saved, factory = RunConfig.read(origin), experiment.environment_factory
    if isinstance(factory, NamedEnvironment) and not saved.environment.preprocess:
        experiment = dataclasses.replace(experiment, environment_factory=dataclasses.replace(factory, preprocess=False))
    config = acme_compat.config_of(experiment.builder)
    recorded = saved.builder.config
    wanted = code_records.settled_settings(experiment.builder)
    kept = {}
    fields = settings.describe(type(config)) if dataclasses.is_dataclass(config) else {}
    for name in settings.marked(fields, mark):
        if name in recorded and fields[name].parse(recorded[name]) != fields[name].parse(wanted[name]):
            _log.warning(f"{name} stays {recorded[name]}, as the weights in {origin} were trained so")
            kept[name] = fields[name].parse(recorded[name])
    if not kept:
        return experiment
    return dataclasses.replace(experiment, builder=acme_compat.copy_with_settings(experiment.builder, kept))
