"""DQN's settings."""

import dataclasses
from typing import ClassVar

from acmekit.builders.config import QLearningConfig
from acmekit.settings import setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class DQNConfig(QLearningConfig):
    """DQN's settings. An item is an n-step transition."""

    item_settings: ClassVar = ("discount", "n_step", "max_abs_reward")
    """The settings that are built into stored items."""

    num_sgd_steps_per_step: int = 8
    max_gradient_norm: float | None = 10.0
    double_q: bool = setting(True, "The online network picks the next action, and the target network values it.")
    layer_norm: bool = setting(True, "Normalise the default network's hidden layers.")
    huber_loss_parameter: float = setting(1.0, "The error beyond which the loss is linear.", above=0)
    max_abs_reward: float | None = setting(None, "Clip each stored reward to this. Scores stay unclipped.", above=0)
    actor_priorities: bool = setting(False, "Actors give new items their error as priority, not the highest so far.")
