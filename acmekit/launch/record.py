"""config.json: an experiment written down, and built again from what was written."""

import dataclasses
import inspect
import json
import logging
import platform
from pathlib import Path
from typing import Any

import acmekit
from acmekit import references, settings, specs
from acmekit.builders import registry
from acmekit.envs import NamedEnvironment, Spaces
from acmekit.envs.multi_agent import spaces_from_json
from acmekit.errors import UsageError
from acmekit.launch.experiment import Experiment, Job
from acmekit.replay.backend import installed_version
from acmekit.runs import RunDirectory, files

_log = logging.getLogger(__name__)

_LIBRARIES = ("dm-acme", "dm-reverb", "tensorflow-cpu", "jax", "dm-haiku", "optax", "numpy", "gymnasium")
_FACTORIES = {
    "environment": "environment_factory",
    "eval_environment": "eval_environment_factory",
    "networks": "network_factory",
}


def describe(job: Job) -> dict[str, Any]:
    experiment = job.experiment
    config = {
        "format_version": files.FORMAT_VERSION,
        "builder": _describe_builder(experiment.builder),
        **{key: _describe_factory(getattr(experiment, name)) for key, name in _FACTORIES.items()},
        "steps": experiment.max_num_actor_steps,
        "seed": experiment.seed,
        "options": dataclasses.asdict(job.options) | {"num_envs": job.num_envs},
        "spaces": job.spaces.to_json(),
        "specs": specs.in_words(job.spaces.environment_spec()),
        "versions": {"python": platform.python_version(), "acmekit": acmekit.__version__}
        | {name: installed_version(name) for name in _LIBRARIES},
    }
    return json.loads(json.dumps(config, default=repr))


def shared_settings(config: dict[str, Any]) -> dict[str, Any]:
    """What an actor that was started by hand takes from the learner, so that the two cannot disagree unawares."""
    return {
        "builder": config["builder"]["name"],
        "config": config["builder"]["config"],
        "specs": config["specs"],
        "steps": config["steps"],
        "seed": config["seed"],
        "options": {name: config["options"][name] for name in ("num_actors", "num_envs", "lockstep")},
    }


def config_values(builder: Any) -> dict[str, Any]:
    config = getattr(builder, "config", None)
    fields = settings.describe(type(config)) if dataclasses.is_dataclass(config) else {}
    return {name: getattr(config, name) for name in fields}


def _describe_builder(builder: Any) -> dict[str, Any]:
    cls, values = type(builder), config_values(builder)
    return {
        "name": cls.__name__,
        "reference": references.reference_to(cls) if _can_be_rebuilt(builder, values) else None,
        "config": values,
        "source": references.provenance(cls),
    }


def _can_be_rebuilt(builder: Any, values: dict[str, Any]) -> bool:
    """Whether the class and the plain settings say all there is to say about this builder."""
    names = [name for name in inspect.signature(type(builder)).parameters if name != "config"]
    try:
        twin = registry.build(type(builder), values)
        return all(
            bool(getattr(twin, name, None) == getattr(builder, name, None))
            for name in ["config", *names, *(f"_{name}" for name in names)]
        )
    except (UsageError, ValueError):
        return False


def _describe_factory(factory: Any) -> dict[str, Any] | None:
    if factory is None:
        return None
    if isinstance(factory, NamedEnvironment):
        source = references.provenance(factory.user_factory())
        return {"name": factory.name, "arguments": factory.arguments, "source": source}
    return {"reference": references.reference_to(factory), "source": references.provenance(factory)}


def check_resumable(saved: dict[str, Any], new: dict[str, Any], job: Job) -> None:
    """Refuses to continue a run as another agent or on another task, and reports the settings that change."""
    for part in ("builder", "environment"):
        old_name, new_name = saved[part].get("name"), new[part].get("name")
        # The folder is left out, since a file may have moved.
        if old_name and new_name and _without_folder(old_name) != _without_folder(new_name):
            raise UsageError(f"{job.directory} holds a run of {old_name}, not of {new_name}.\nUse another --out.")
    specs.require_same(job.spaces.environment_spec(), spaces_of(saved).environment_spec(), "the environment")
    old = _recorded(saved, getattr(job.experiment.builder, "config", None)) | {
        "seed": saved["seed"],
        "env_arg": saved["environment"].get("arguments"),
    }
    now = new["builder"]["config"] | {"seed": new["seed"], "env_arg": new["environment"].get("arguments")}
    for name, value in now.items():
        if value != old.get(name, value):
            _log.warning(f"{name} changes from {old[name]} to {value}")


def _recorded(config: dict[str, Any], config_class: Any) -> dict[str, Any]:
    return getattr(config_class, "when_unrecorded", {}) | config["builder"]["config"]


def _without_folder(name: str) -> str:
    return Path(name).name if ".py:" in name else name


def spaces_of(config: dict[str, Any]) -> Spaces:
    return spaces_from_json(config["spaces"])


def rebuild(directory: RunDirectory, needs_environment: bool = True) -> Experiment:
    """The experiment that a run recorded. This imports the code that it references."""
    config = directory.config()
    builder_class = _resolve(config["builder"], "builder", directory)
    cls = registry.config_class(builder_class)
    values = settings.parse_all(_recorded(config, cls), settings.describe(cls) if cls else {}, "config.json")
    factories: dict[str, Any] = {"environment_factory": _no_environment}
    for key, name in _FACTORIES.items():
        if (entry := config.get(key)) and (needs_environment or key == "networks"):
            is_named = "name" in entry
            _note_changes(entry if is_named else {})
            factories[name] = (
                NamedEnvironment(entry["name"], entry["arguments"]) if is_named else _resolve(entry, name, directory)
            )
    builder = registry.build(builder_class, values)
    return Experiment(builder, max_num_actor_steps=config["steps"], seed=config["seed"], **factories)


def _no_environment(seed: int) -> None:
    raise UsageError("this experiment was loaded without its environment.")


def _resolve(entry: dict[str, Any], what: str, directory: RunDirectory) -> Any:
    try:
        if entry["reference"] is None:
            raise UsageError("it exists only in the script that started the run.")
        _note_changes(entry)
        return references.resolve(entry["reference"])
    except UsageError as error:
        raise UsageError(
            f"the {what} of this run cannot be imported: {str(error).splitlines()[0]}\n"
            f"In Python, pass the experiment: acmekit.load_policy({str(directory)!r}, experiment=experiment)\n"
            f"or acmekit.run(experiment, out={str(directory)!r}, resume=True)"
        ) from None


def _note_changes(entry: dict[str, Any]) -> None:
    source = entry.get("source")
    if source and (path := Path(source["file"])).is_file() and references.file_hash(path) != source["sha256"]:
        _log.warning(f"{path} has changed since this run was trained")
