"""Munchausen DQN, which is DQN with other targets."""

import dataclasses

from acmekit.builders.base import read_presets
from acmekit.builders.dqn.builder import DQNBuilder
from acmekit.builders.dqn.config import DQNConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class MunchausenConfig(DQNConfig):
    """DQN's settings, with Munchausen's targets."""

    munchausen: bool = True


class MunchausenBuilder(DQNBuilder):
    """Munchausen DQN (Vieillard et al., 2020): soft Q-learning, with the policy's log-probability in the reward."""

    config_class = MunchausenConfig
    presets = read_presets("dqn/munchausen.yaml")
