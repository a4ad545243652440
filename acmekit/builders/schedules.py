"""Gives a schedule the same share of a run of another length."""

from collections.abc import Mapping
from typing import NamedTuple

from acmekit.builders import registry
from acmekit.builders.config import LearnerConfig

_LONGEST = 2**63 - 1  # The largest whole number that a setting takes.


class RunLength(NamedTuple):
    """A run's environment steps, and the gradient updates that it makes for each."""

    steps: int
    updates_per_step: float


def updates_per_step(builder_class: type, values: Mapping[str, object], num_envs: int) -> float:
    """The updates for each environment step of an agent with these settings, or 1 if its config does not say."""
    config_class = registry.config_class(builder_class)
    if config_class is None or not issubclass(config_class, LearnerConfig):
        return 1.0
    # Not through the constructor: a subclass may refuse the values that its parent's preset was tuned with.
    config = object.__new__(config_class)
    defaults = {name: field.default for name, field in registry.config_fields(builder_class).items()}
    for name, value in {**defaults, **values}.items():
        object.__setattr__(config, name, value)
    return config.updates_per_step(num_envs)


def rescaled(value: int, unit: str | None, old: RunLength, new: RunLength, steps_done: int = 0) -> int:
    """The length of a schedule that is to `new` as `value` is to `old`.

    Args:
        value: Its length in the old run.
        unit: "updates", or else it counts steps.
        old: The run for which it was set.
        new: The run that takes it over.
        steps_done: The steps of the new run that have already been learned from, at the old rate.
    """
    factor = new.steps / old.steps
    if unit == "updates" and new.updates_per_step != old.updates_per_step:
        done = min(steps_done, new.steps)
        factor = (done + (new.steps - done) * new.updates_per_step / old.updates_per_step) / old.steps
    return value if factor == 1 else min(max(1, round(value * factor)), _LONGEST)
