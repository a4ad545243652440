"""Hindsight as an option of the agents that learn from n-step transitions."""

import dataclasses
import logging
import operator
from typing import Literal, TypeVar

from acmekit import replay
from acmekit.adders import BatchAdder, HindsightAdder, NStepAdder
from acmekit.adders.hindsight import copies_per_step
from acmekit.builders.config import MAX_TABLE_SIZE, ReplayConfig, is_left_to
from acmekit.settings import setting, spelled
from acmekit.system.notices import warn_once

_log = logging.getLogger(__name__)

_options_of = operator.attrgetter("hindsight_strategy", "hindsight_goals")

Config = TypeVar("Config", bound="HindsightConfig")


@dataclasses.dataclass(frozen=True, kw_only=True)
class HindsightConfig(ReplayConfig):
    """The settings of hindsight experience replay."""

    hindsight: bool = setting(False, "On a goal environment, also store each step with goals that were achieved.")
    hindsight_strategy: Literal["future", "final", "episode"] = setting(
        "future", "Those goals come from later in the episode, from its end, or from anywhere in it."
    )
    hindsight_goals: int = setting(4, "New goals for each step. With final there is one.", minimum=1, maximum=100)


def uses_hindsight(config: HindsightConfig) -> bool:
    """Whether a config asks for hindsight. An agent for the first release may have its own setting of that name."""
    return is_left_to(HindsightConfig, config, "hindsight") and config.hindsight


def counting_copies(config: Config) -> Config:
    """The config for a table's sizes and ratio. The user's count real steps, and hindsight stores copies of each."""
    if not uses_hindsight(config):
        if is_left_to(HindsightConfig, config, "hindsight") and _options_of(config) != _options_of(HindsightConfig):
            warn_once(_log, "the settings of hindsight have no effect without %s", spelled("hindsight"))
        return config
    copies = copies_per_step(config.hindsight_strategy, config.hindsight_goals)
    return dataclasses.replace(
        config,
        min_replay_size=min(copies * config.min_replay_size, MAX_TABLE_SIZE),
        max_replay_size=min(copies * config.max_replay_size, MAX_TABLE_SIZE),
        samples_per_insert=config.samples_per_insert and config.samples_per_insert / copies,
    )


def transition_adder(
    client: replay.ReplayClient, config: HindsightConfig, n_step: int, max_abs_reward: float | None = None
) -> BatchAdder:
    """An adder of n-step transitions, which relabels them if the config says so."""
    arguments = client, n_step, config.discount, config.replay_table_name, max_abs_reward
    if uses_hindsight(config):
        return HindsightAdder(*arguments, strategy=config.hindsight_strategy, goals=config.hindsight_goals)
    return NStepAdder(*arguments)
