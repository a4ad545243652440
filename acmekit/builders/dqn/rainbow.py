"""Rainbow, which is DQN with other defaults."""

import dataclasses
from typing import Literal

from acmekit.builders.dqn.builder import DQNBuilder
from acmekit.builders.dqn.config import DQNConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class RainbowConfig(DQNConfig):
    """DQN's settings, with Rainbow's defaults."""

    value_head: Literal["mean", "categorical", "quantile"] = "categorical"
    noisy_nets: bool = True
    dueling_streams: bool = True
    priority_exponent: float = 0.5
    adam_eps: float = 1.5e-4
    epsilon_end: float = 0.01  # The paper has no ε, but a network of the user's own may have no noise to explore with.


class RainbowBuilder(DQNBuilder):
    """Rainbow (Hessel et al., 2018): DQN with a categorical head and noisy nets."""

    config_class = RainbowConfig
