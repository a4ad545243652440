"""Presets: the settings that suit an agent on an environment, and schedules that follow the length of the run.

A builder's `presets` attribute has settings by environment name or pattern. A subclass inherits its parent's, and a
wrapper those of its `wrapped_class`. A default that the heir's config changes wins over them.
"""

import dataclasses
import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from acmekit import acme_compat, settings
from acmekit.builders import LearnerConfig, ReplayConfig, registry, stacks
from acmekit.builders.stacks import WrapperClass
from acmekit.config import files
from acmekit.config.layers import DEFAULT_STEPS, DEFAULT_UPDATES, Layer, parse_layer
from acmekit.envs import NamedEnvironment
from acmekit.runs.record import RunRecord
from acmekit.types import Counts


class RunLength(NamedTuple):
    """A run's environment steps, the gradient updates that it makes for each, and the steps that only fill replay."""

    steps: int
    updates_per_step: float
    warm_up_steps: int = 0

    def updates_in(self, steps: int) -> float:
        """The updates of this many steps that begin with an empty replay."""
        return max(0, steps - self.warm_up_steps) * self.updates_per_step


class Preset(NamedTuple):
    """The settings that apply where the user gives none.

    Attributes:
        name: The agent and the pattern, as in "dqn CartPole-v1".
        settings: Its values.
        schedules: Those of its values that are a share of the run, and so follow its length.
        length: The run for which they were set.
    """

    name: str | None = None
    settings: Layer = Layer()
    schedules: Mapping[str, int] = {}
    length: RunLength = RunLength(DEFAULT_STEPS, 1.0)


def preset_owners(builder_class: type) -> dict[str, type]:
    """The builder that declares each pattern which this one has a preset for. Its own come first."""
    wrapped_class = getattr(builder_class, "wrapped_class", None)
    owners: dict[str, type] = {}
    for ancestor in builder_class.__mro__:
        for pattern in vars(ancestor).get("presets") or {}:
            owners.setdefault(pattern, ancestor)
    for pattern, owner in (preset_owners(wrapped_class) if wrapped_class else {}).items():
        owners.setdefault(pattern, owner)
    return owners


def find_preset(builder_class: type, environment: str) -> Preset:
    """The first of a builder's presets whose pattern matches the environment, or an empty one."""
    name = NamedEnvironment(environment).preset_name()
    for pattern, owner in preset_owners(builder_class).items():
        if fnmatch.fnmatchcase(name, pattern):
            return inherited_preset(builder_class, owner, pattern)
    return Preset()


def inherited_preset(builder_class: type, owner: type, pattern: str) -> Preset:
    """The preset that `owner` declares for a pattern, as it applies to `owner` or an heir."""
    written = dict(vars(owner)["presets"][pattern])
    if "env_arg" in written:  # The values of a preset file are all text.
        written["env_arg"] = files.typed_by_spelling(written["env_arg"])
    # The schedules were tuned with the owner's values, also of the settings whose defaults the heir has changed.
    overruled = changed_defaults(builder_class, owner)
    for name in overruled.keys() & written.keys():
        overruled[name] = registry.config_fields(owner)[name].parse(written.pop(name))
    layer = parse_layer(builder_class, written, "the preset")
    schedules = settings.marked(registry.config_fields(builder_class), "schedule")
    return Preset(
        name=f"{owner.__name__.removesuffix('Builder').lower()} {pattern}",
        settings=layer,
        schedules={name: layer.agent[name] for name in schedules if layer.agent.get(name)},
        length=run_length(builder_class, layer | Layer(agent=overruled)),
    )


def with_run_shares(preset: Preset, agent_wrappers: Sequence[WrapperClass]) -> Preset:
    """The preset, with the schedules that these wrappers declare as shares of the run."""
    steps = preset.length.steps
    schedules = wrapper_schedules(agent_wrappers, steps, preset.length.updates_in(steps))
    layer = preset.settings | Layer(agent=schedules)
    return preset._replace(settings=layer, schedules={**preset.schedules, **schedules})


def wrapper_schedules(agent_wrappers: Sequence[WrapperClass], steps: int, updates: float) -> dict[str, int]:
    """The wrappers' `run_shares` of a run's steps or updates. A run that makes no update has no share of them."""
    schedules = {}
    for wrapper in agent_wrappers:
        fields = stacks.own_fields(wrapper)
        for name, share in wrapper.run_shares.items():
            if whole := updates if fields[name].metadata.get("schedule") == "updates" else steps:
                schedules[name] = _scaled(whole, share)
    return schedules


def preset_of_run(builder_class: type, run: RunRecord, agent_wrappers: Sequence[WrapperClass] = ()) -> Preset:
    """A run's recorded settings as a preset, which does not change when the agent's own presets or defaults do."""
    fields = registry.config_fields(builder_class, agent_wrappers)
    layer = Layer(
        agent=recorded_values(fields, run, fields),
        run={"updates" if run.offline else "steps": run.steps, "seed": run.seed},
        options=run.options.inherited_on_resume(),
    )
    schedules = {name: layer.agent[name] for name in run.run_shares if layer.agent.get(name)}
    return Preset(run.preset, layer, schedules, run_length(builder_class, layer))


def preset_of_sibling(
    builder_class: type, sibling: RunRecord, current: Preset, agent_wrappers: Sequence[WrapperClass] = ()
) -> Preset:
    """The preset for a new seed of a sweep: that of a seed which it already has.

    What that seed was given is left to the current preset, so that the sweep sees a flag that is now missing.
    """

    def not_given(values: Mapping[str, object]) -> dict[str, object]:
        return {name: value for name, value in values.items() if name not in sibling.given}

    recorded = preset_of_run(builder_class, sibling, agent_wrappers)
    kept = Layer(*map(not_given, (recorded.settings.agent, recorded.settings.run, recorded.settings.options)))
    agent = {name: value for name, value in current.settings.agent.items() if name in sibling.given}
    return recorded._replace(settings=dataclasses.replace(current.settings, agent=agent) | kept)


def recorded_values(fields: Mapping[str, settings.Field], run: RunRecord, names: Iterable[str]) -> dict[str, Any]:
    """A run's values, in their fields' types, of those of the named settings that it has recorded."""
    return {name: fields[name].parse(run.builder.config[name]) for name in names if name in run.builder.config}


def changed_defaults(builder_class: type, ancestor: type) -> dict[str, object]:
    """The ancestor's default for each setting that the builder lacks, or has with another default."""
    own = registry.config_fields(builder_class)
    changed = {}
    for name, inherited in registry.config_fields(ancestor).items():
        if name not in own or own[name].default != inherited.default:
            changed[name] = inherited.default
    return changed


def run_length(builder_class: type, values: Layer) -> RunLength:
    """How long a run with these values is. An offline run's steps are its updates."""
    traits, config_class = acme_compat.traits_of(builder_class), registry.config_class(builder_class)
    if traits.offline:
        return RunLength(values.run.get("updates") or DEFAULT_UPDATES, 1.0)
    steps = values.run.get("steps", DEFAULT_STEPS)
    if config_class is None or not issubclass(config_class, LearnerConfig):
        return RunLength(steps, 1.0)
    # Not through the constructor: a subclass may refuse the values that its parent's preset was tuned with.
    config = object.__new__(config_class)
    defaults = {name: field.default for name, field in registry.config_fields(builder_class).items()}
    for name, value in {**defaults, **values.agent}.items():
        object.__setattr__(config, name, value)
    num_envs = values.options.get("num_envs") or traits.default_num_envs
    warm_up_steps = config.min_replay_size * config.steps_per_item() if isinstance(config, ReplayConfig) else 0
    return RunLength(steps, config.updates_per_step(num_envs), warm_up_steps)


def rescaled_schedules(
    builder_class: type, preset: Preset, values: Layer, done: Counts, agent_wrappers: Sequence[WrapperClass] = ()
) -> dict[str, int]:
    """A preset's schedules, each with the same share of a run with these values as of the run that it was set for.

    `done` is how far a resumed run has come, at the old rate of updates.
    """
    if not preset.schedules:
        return {}
    old, new = preset.length, run_length(builder_class, values)
    steps_factor = updates_factor = new.steps / old.steps
    if new.updates_per_step != old.updates_per_step:
        before = min(done.actor_steps, new.steps)
        updates_factor = (before + (new.steps - before) * new.updates_per_step / old.updates_per_step) / old.steps

    fields = registry.config_fields(builder_class, agent_wrappers)
    rescaled = {}
    for name, length in preset.schedules.items():
        factor = updates_factor if fields[name].metadata.get("schedule") == "updates" else steps_factor
        rescaled[name] = length if factor == 1 else _scaled(length, factor)
    if new == old:
        return rescaled

    # A wrapper's shares are known, and need no rescaling. Replay may have to fill again, so the fewer updates count.
    steps_left = new.steps - done.position(acme_compat.traits_of(builder_class).offline)
    declared = wrapper_schedules(agent_wrappers, new.steps, done.learner_steps + new.updates_in(steps_left))
    return {name: declared.get(name, length) for name, length in rescaled.items()}


def _scaled(length: float, factor: float) -> int:
    """Their product, as a length that a schedule can have."""
    return min(max(1, round(length * factor)), settings.LARGEST_INTEGER)
