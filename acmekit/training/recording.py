"""Writes an experiment down as a `RunConfig`, and builds it again from one."""

import dataclasses
import inspect
import json
import logging
import platform
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from acmekit import acme_compat, protocols, references, settings, specs
from acmekit._version import VERSION
from acmekit.builders import registry
from acmekit.envs import NamedEnvironment, Spaces
from acmekit.envs.multi_agent import spaces_from_json
from acmekit.errors import UsageError
from acmekit.runs import RunDirectory
from acmekit.runs.config import BuilderRecord, FactoryRecord, RunConfig
from acmekit.runs.options import Options
from acmekit.system.versions import installed_version
from acmekit.training.context import RunContext
from acmekit.training.experiment import Experiment

_log = logging.getLogger(__name__)

_LIBRARIES = ("dm-acme", "dm-reverb", "tensorflow-cpu", "jax", "dm-haiku", "optax", "numpy", "gymnasium")


def describe(context: RunContext) -> RunConfig:
    """The config of a run, exactly as it will read back from its file."""
    experiment = context.experiment
    versions: dict[str, str | None] = {"python": platform.python_version(), "acmekit": VERSION}
    versions.update({name: installed_version(name) for name in _LIBRARIES})
    eval_factory = experiment.eval_environment_factory
    network_factory = experiment.network_factory
    option_values = dataclasses.asdict(context.options)
    option_values["num_envs"] = context.num_envs
    config = RunConfig(
        builder=_describe_builder(experiment.builder),
        environment=_describe_factory(experiment.environment_factory),
        eval_environment=_describe_factory(eval_factory) if eval_factory else None,
        networks=_describe_factory(network_factory) if network_factory else None,
        steps=experiment.max_num_actor_steps,
        seed=experiment.seed,
        options=Options(**option_values),
        spaces=context.spaces.to_json(),
        specs=specs.in_words(context.spaces.environment_spec()),
        versions=versions,
    )
    return RunConfig.from_json(json.loads(json.dumps(config.to_json(), default=repr)))


def _describe_builder(builder: protocols.Builder) -> BuilderRecord:
    config = acme_compat.config_of(builder)
    fields = settings.describe(type(config)) if dataclasses.is_dataclass(config) else {}
    values = {name: getattr(config, name) for name in fields}
    cls = type(builder)
    reference = references.reference_to(cls) if _can_be_rebuilt(builder, values) else None
    return BuilderRecord(cls.__name__, values, reference, references.provenance(cls))


def _can_be_rebuilt(builder: protocols.Builder, values: Mapping[str, object]) -> bool:
    """Whether the class and the plain settings say all there is to say about this builder."""
    attributes = ["config"]
    for parameter in inspect.signature(type(builder)).parameters:
        if parameter != "config":
            attributes += [parameter, f"_{parameter}"]
    try:
        twin = registry.build(type(builder), values)
        return all(getattr(twin, name, None) == getattr(builder, name, None) for name in attributes)
    except ValueError:  # The class refuses the settings alone, or an attribute is an array.
        return False


def _describe_factory(factory: Callable[..., object]) -> FactoryRecord:
    if isinstance(factory, NamedEnvironment):
        return FactoryRecord(factory.name, factory.arguments, source=references.provenance(factory.user_factory()))
    return FactoryRecord(reference=references.reference_to(factory), source=references.provenance(factory))


def spaces_of(config: RunConfig) -> Spaces:
    """The spaces of the environment that a run trained on."""
    return spaces_from_json(config.spaces)


def recorded_settings(config: RunConfig, config_class: type | None) -> dict[str, object]:
    """The builder's settings in a run. One that did not exist yet has the value with which such runs were trained."""
    return getattr(config_class, "when_unrecorded", {}) | config.builder.config


def rebuild(directory: RunDirectory, needs_environment: bool = True) -> Experiment:
    """The experiment that a run recorded. This imports the code that it references."""
    config = RunConfig.read(directory)
    builder_class = _import(config.builder, "builder", directory)
    recorded = recorded_settings(config, registry.config_class(builder_class))
    values = settings.parse_all(recorded, registry.config_fields(builder_class), "config.json")

    environment_factory: Callable[..., object] = _no_environment
    eval_factory = network_factory = None
    if needs_environment:
        environment_factory = _rebuild_factory(config.environment, "environment_factory", directory)
        if config.eval_environment:
            eval_factory = _rebuild_factory(config.eval_environment, "eval_environment_factory", directory)
    if config.networks:
        network_factory = _rebuild_factory(config.networks, "network_factory", directory)
    return Experiment(
        builder=registry.build(builder_class, values),
        environment_factory=environment_factory,
        max_num_actor_steps=config.steps,
        seed=config.seed,
        network_factory=network_factory,
        eval_environment_factory=eval_factory,
    )


def _no_environment(seed: int) -> None:
    raise UsageError("this experiment was loaded without its environment.")


def _rebuild_factory(record: FactoryRecord, what: str, directory: RunDirectory) -> Callable[..., object]:
    if record.name is None:
        return _import(record, what, directory)
    _warn_if_changed(record.source)
    return NamedEnvironment(record.name, record.arguments)


def _import(record: BuilderRecord | FactoryRecord, what: str, directory: RunDirectory) -> Any:
    try:
        if record.reference is None:
            raise UsageError("it exists only in the script that started the run.")
        _warn_if_changed(record.source)
        return references.resolve(record.reference)
    except UsageError as error:
        raise UsageError(
            f"the {what} of this run cannot be imported: {str(error).splitlines()[0]}\n"
            f"In Python, pass the experiment: acmekit.load_policy({str(directory)!r}, experiment=experiment)\n"
            f"or acmekit.run(experiment, out={str(directory)!r}, resume=True)"
        ) from None


def _warn_if_changed(source: references.SourceFile | None) -> None:
    if source is None:
        return
    path = Path(source["file"])
    if path.is_file() and references.file_hash(path) != source["sha256"]:
        _log.warning(f"{path} has changed since this run was trained")
