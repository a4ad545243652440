"""Gymnasium's registry of ids, and which module put each one there."""

import functools
import runpy
import weakref
from types import ModuleType

import gymnasium
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from acmekit import references
from acmekit.envs import atari, suites

# What importing each module added or replaced. A later module may register the same id again.
_REGISTERED_BY: weakref.WeakKeyDictionary[ModuleType, dict[str, EnvSpec]] = weakref.WeakKeyDictionary()


def registered(name: str) -> EnvSpec | None:
    """The spec of an id. One without a version gets the highest, as in `gymnasium.make`."""
    atari.register_games(name)
    suites.register_ids(name)
    try:
        namespace, base, version = parse_env_id(name)
    except gymnasium.error.Error:
        return None
    if version is None:
        version = find_highest_version(namespace, base)
    return gymnasium.registry.get(get_env_id(namespace, base, version))


def import_module(where: str) -> ModuleType:
    """Imports a module or a file, and notes the ids that it registers."""
    before = dict(gymnasium.registry)
    module = references.module_at(where)
    added = {name: spec for name, spec in gymnasium.registry.items() if before.get(name) is not spec}
    _REGISTERED_BY.setdefault(module, {}).update(added)
    return module


def registered_by(where: str, name: str) -> EnvSpec | None:
    """The spec of an id that this module or file registers. None if the id is unknown, or is another library's."""
    module = import_module(where)
    spec = registered(name)
    if spec is None:
        return None
    if own := _REGISTERED_BY[module].get(spec.id):
        is_observed = any(ids.get(spec.id) is spec for ids in _REGISTERED_BY.values())
        return own if is_observed else spec  # The user has registered it anew, as by reloading the module.
    # The module may have been imported earlier, unobserved.
    return spec if _library_of(spec) in (None, where.partition(".")[0]) else None


def _library_of(spec: EnvSpec) -> str | None:
    """The package that registered this id, if it is one that acmekit imports unasked."""
    if spec == _gymnasiums_own().get(spec.id):
        return "gymnasium"
    if atari.is_ales_own(spec):
        return "ale_py"
    if spec.namespace == "acmekit":
        return "acmekit"
    package = suites.package_of(spec.id)
    return package if suites.package_that_builds(spec) == package else None


@functools.cache
def _gymnasiums_own() -> dict[str, EnvSpec]:
    """The ids that come with Gymnasium, found by having it register them again in an empty registry."""
    everyones = dict(gymnasium.registry)
    gymnasium.registry.clear()
    try:
        runpy.run_path(gymnasium.envs.__file__)
        return dict(gymnasium.registry)
    finally:
        gymnasium.registry.clear()
        gymnasium.registry.update(everyones)
