"""Hindsight as an option of the agents that learn from n-step transitions."""

import dataclasses
from typing import Literal, TypeVar

from acmekit import replay
from acmekit.adders import BatchAdder, HindsightAdder, NStepAdder
from acmekit.adders.hindsight import copies_per_step
from acmekit.builders.config import MAX_TABLE_SIZE, ReplayConfig
from acmekit.settings import setting

Config = TypeVar("Config", bound="HindsightConfig")


@dataclasses.dataclass(frozen=True, kw_only=True)
class HindsightConfig(ReplayConfig):
    """The settings of hindsight experience replay."""

    hindsight: bool = setting(False, "On a goal environment, also store each step with goals that were achieved.")
    hindsight_strategy: Literal["future", "final", "episode"] = setting(
        "future", "Those goals come from later in the episode, from its end, or from anywhere in it."
    )
    hindsight_goals: int = setting(4, "New goals for each step. With final there is one.", minimum=1, maximum=100)

    @property
    def items_per_step(self) -> int:
        """The items that are stored for each real step. `replay.ratio_limiter` reads it."""
        return copies_per_step(self.hindsight_strategy, self.hindsight_goals) if self.hindsight else 1

    def unused_settings(self) -> dict[str, str]:
        """The choice of new goals, where there is none to make."""
        unused = super().unused_settings()
        if not self.hindsight:
            unused["hindsight_strategy"] = unused["hindsight_goals"] = "without hindsight"
        elif self.hindsight_strategy == "final":
            unused["hindsight_goals"] = "with the final hindsight_strategy"
        return unused


def counting_copies(config: Config) -> Config:
    """The config for a table, whose sizes and ratio count items. The user's count real steps.

    It has hindsight off, so that the copies are not counted a second time.
    """
    if not config.hindsight:
        return config
    copies = config.items_per_step
    return dataclasses.replace(
        config,
        hindsight=False,
        min_replay_size=min(copies * config.min_replay_size, MAX_TABLE_SIZE),
        max_replay_size=min(copies * config.max_replay_size, MAX_TABLE_SIZE),
        samples_per_insert=config.samples_per_insert and config.samples_per_insert / copies,
    )


def transition_adder(
    client: replay.ReplayClient, config: HindsightConfig, n_step: int, max_abs_reward: float | None = None
) -> BatchAdder:
    """An adder of n-step transitions, which relabels them if the config says so."""
    arguments = client, n_step, config.discount, config.replay_table_name, max_abs_reward
    if config.hindsight:
        return HindsightAdder(*arguments, strategy=config.hindsight_strategy, goals=config.hindsight_goals)
    return NStepAdder(*arguments)
