"""Presets: settings that suit an agent on an environment, by the environment's name or a pattern for it.

A built-in agent keeps its presets in the `presets.yaml` beside its builder. Any other builder keeps them in its
`presets` class attribute: no file is looked for, whatever the class is called and wherever it is defined.
"""

import fnmatch
import inspect
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from acmekit.builders import registry
from acmekit.builders.dqn import DQNBuilder
from acmekit.builders.impala import IMPALABuilder
from acmekit.builders.maddpg import MADDPGBuilder
from acmekit.builders.ppo import PPOBuilder
from acmekit.builders.r2d2 import R2D2Builder
from acmekit.builders.sac import SACBuilder
from acmekit.builders.wrappers import SecondTableBuilder, WrapperBuilder

_BUILT_IN = (DQNBuilder, IMPALABuilder, MADDPGBuilder, PPOBuilder, R2D2Builder, SACBuilder)
_ALGORITHM = ("make_networks", "make_policy", "make_parts", "make_loss", "make_learner")
_ACTING = ("make_policy", "make_actor")


class Preset(NamedTuple):
    """One agent's settings for the environments whose names match a pattern."""

    agent: str
    pattern: str
    settings: dict[str, object]
    """As they were written. `settings.parse_all` converts and checks them."""


class FoundPreset(NamedTuple):
    """The preset that applies to a run. Where none does, it has no name and no settings."""

    name: str | None
    """The agent and the pattern, as in "dqn CartPole-v1"."""
    settings: dict[str, object]


def presets_of(builder_class: type) -> Iterator[Preset]:
    """A builder's presets: its own first, then those that it inherits.

    An inherited preset leaves out the settings whose defaults the builder has changed. It leaves out its variant of
    the algorithm too, if the builder is a variant itself.
    """
    for ancestor in _ancestors(builder_class):
        presets = _own_presets(ancestor)
        if not presets:
            continue
        agent = ancestor.__name__.removesuffix("Builder").lower()
        left_out = _changed_settings(builder_class, ancestor)
        config_class = registry.config_class(ancestor)
        variants = set(getattr(config_class, "variant_settings", ()))
        if variants & left_out or _overrides_any(builder_class, ancestor, _ALGORITHM):
            left_out |= variants
        if _overrides_any(builder_class, ancestor, _ACTING):
            left_out.update(getattr(config_class, "policy_state_settings", ()))
        if "samples_per_insert" in left_out:  # The run has another number of updates.
            left_out.add("learning_rate_decay_updates")
        for pattern, settings in presets.items():
            yield Preset(agent, pattern, {name: value for name, value in settings.items() if name not in left_out})


def find_preset(builder_class: type, environment: str) -> FoundPreset:
    """The first of a builder's presets whose pattern matches the environment's name."""
    for preset in presets_of(builder_class):
        if fnmatch.fnmatchcase(environment, preset.pattern):
            return FoundPreset(f"{preset.agent} {preset.pattern}", preset.settings)
    return FoundPreset(None, {})


def without_overruled(builder_class: type, preset: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A preset's parsed values, without the variant that they choose if one of the user's values overrules it."""
    config_class = registry.config_class(builder_class)
    fields = registry.config_fields(builder_class)
    left_out = ()
    for name in given.keys() & set(getattr(config_class, "overruling_settings", ())):
        if given[name] != preset.get(name, fields[name].default):
            left_out = getattr(config_class, "variant_settings", ())
    return {name: value for name, value in preset.items() if name not in left_out}


def _ancestors(builder_class: type) -> list[type]:
    """The class and its bases and, for a wrapper, the built-in agent whose config it has."""
    ancestors = list(builder_class.__mro__)
    if issubclass(builder_class, WrapperBuilder) and (config_class := registry.config_class(builder_class)):
        ancestors += [agent for agent in _BUILT_IN if agent.config_class in config_class.__mro__]
    return ancestors


def _own_presets(builder_class: type) -> Mapping[str, Mapping[str, object]]:
    if builder_class not in _BUILT_IN:
        return vars(builder_class).get("presets") or {}
    path = Path(inspect.getfile(builder_class)).with_name("presets.yaml")
    # BaseLoader leaves every value as text, so that the setting's own type decides what `1e-3` or `no` means.
    return yaml.load(path.read_text(encoding="utf-8"), yaml.BaseLoader)


def _overrides_any(builder_class: type, ancestor: type, methods: Sequence[str]) -> bool:
    """Whether a builder has its own version of one of these methods of its ancestor."""
    own_classes = set(builder_class.__mro__) - {*ancestor.__mro__, *SecondTableBuilder.__mro__}
    return any(name in vars(cls) for cls in own_classes for name in methods)


def _changed_settings(builder_class: type, ancestor: type) -> set[str]:
    """The ancestor's settings that the builder lacks, or has with another default."""
    own = registry.config_fields(builder_class)
    changed = set()
    for name, inherited in registry.config_fields(ancestor).items():
        if name not in own or own[name].default != inherited.default:
            changed.add(name)
    return changed
