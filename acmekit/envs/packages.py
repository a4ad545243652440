"""Gymnasium ids that exist only once another package has registered them: MinAtar's, MiniGrid's and POPGym's."""

import importlib

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import FilterObservation

from acmekit.envs.suites import import_optional
from acmekit.errors import UsageError

_PACKAGE_BY_PREFIX = {"minigrid-": "minigrid", "babyai-": "minigrid", "popgym-": "popgym", "minatar/": "minatar"}


def package_of(name: str) -> str | None:
    """The package whose ids begin as this one does."""
    return next((package for prefix, package in _PACKAGE_BY_PREFIX.items() if name.lower().startswith(prefix)), None)


def package_that_builds(spec: EnvSpec) -> str:
    """The top-level package of an id's entry point."""
    entry_point = spec.entry_point
    module = entry_point if isinstance(entry_point, str) else getattr(entry_point, "__module__", "")
    return module.partition(":")[0].partition(".")[0]


def register_ids(name: str) -> None:
    """Has the package that this id seems to belong to register its ids, or says how to install it."""
    package = None if name in gymnasium.registry else package_of(name)
    if package == "minatar":
        _register_minatar(name)
    elif package:
        import_optional(package, name)


def _register_minatar(name: str) -> None:
    if any(spec.namespace == "MinAtar" for spec in gymnasium.registry.values()):
        return
    try:
        module = importlib.import_module("minatar.gym")
    except ModuleNotFoundError:
        raise UsageError(
            f"{name} needs MinAtar, which is not installed. No extra brings it, as its licence is the GPL.\n"
            "Run: pip install minatar"
        ) from None
    module.register_envs()


def without_text(environment: gymnasium.Env) -> gymnasium.Env:
    """A MiniGrid task with its mission as words' numbers, or without a constant one. Other tasks as they are."""
    space = environment.observation_space
    mission = space.spaces.get("mission") if isinstance(space, gymnasium.spaces.Dict) else None
    if not type(mission).__module__.startswith("minigrid."):
        return environment
    # BabyAI's subclass has no placeholders, though its missions vary.
    if type(mission).__name__ == "MissionSpace" and getattr(mission, "ordered_placeholders", None) is None:
        return FilterObservation(environment, ["image", "direction"])
    return importlib.import_module("minigrid.wrappers").DictObservationSpaceWrapper(environment)
