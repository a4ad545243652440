"""Presets: settings that suit an agent on an environment, by the environment's name or a pattern for it.

A builder keeps them in its `presets` class attribute. A subclass inherits its parent's, and a default that its config
changes wins over them.
"""

import fnmatch
from collections.abc import Mapping
from typing import NamedTuple

from acmekit.builders import registry
from acmekit.builders.wrappers import WrapperBuilder


class Preset(NamedTuple):
    """One agent's settings for the environments whose names match a pattern."""

    owner: type
    """The builder that declares it."""
    pattern: str
    settings: Mapping[str, object]
    """As they were written. `settings.parse_all` converts and checks them."""


class FoundPreset(NamedTuple):
    """The preset that applies to a run. Where none does, it has no name and no settings."""

    name: str | None = None
    """The agent and the pattern, as in "dqn CartPole-v1"."""
    settings: Mapping[str, object] = {}
    overruled: Mapping[str, object] = {}
    """The values with which it was tuned, of the settings whose defaults a subclass has changed."""


def presets_of(builder_class: type) -> list[Preset]:
    """A builder's own presets, and then those that it inherits for other patterns."""
    by_pattern: dict[str, Preset] = {}
    for ancestor in _ancestors(builder_class):
        for pattern, settings in (vars(ancestor).get("presets") or {}).items():
            by_pattern.setdefault(pattern, Preset(ancestor, pattern, settings))
    return list(by_pattern.values())


def find_preset(builder_class: type, environment: str) -> FoundPreset:
    """The first of a builder's presets whose pattern matches the environment's name."""
    for owner, pattern, settings in presets_of(builder_class):
        if fnmatch.fnmatchcase(environment, pattern):
            fields, overruled = registry.config_fields(owner), changed_defaults(builder_class, owner)
            overruled |= {name: fields[name].parse(settings[name]) for name in overruled.keys() & settings.keys()}
            return FoundPreset(
                name=f"{owner.__name__.removesuffix('Builder').lower()} {pattern}",
                settings={name: value for name, value in settings.items() if name not in overruled},
                overruled=overruled,
            )
    return FoundPreset()


def changed_defaults(builder_class: type, ancestor: type) -> dict[str, object]:
    """The ancestor's default for each setting that the builder lacks, or has with another default."""
    own = registry.config_fields(builder_class)
    changed = {}
    for name, inherited in registry.config_fields(ancestor).items():
        if name not in own or own[name].default != inherited.default:
            changed[name] = inherited.default
    return changed


def _ancestors(builder_class: type) -> list[type]:
    """The class and its bases and, for a wrapper, the built-in agents whose config it has."""
    ancestors = list(builder_class.__mro__)
    if issubclass(builder_class, WrapperBuilder) and (config_class := registry.config_class(builder_class)):
        built_in = [registry.find(f"acmekit.builders:{name}Builder") for name in registry.BUILT_IN]
        by_config = {registry.config_class(agent): agent for agent in built_in}
        ancestors += [by_config[base] for base in config_class.__mro__ if base in by_config]
    return ancestors
