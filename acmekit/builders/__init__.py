"""A builder is a whole algorithm: its tables, adder, dataset, learner, policy and actor."""

from acmekit.builders.base import Builder
from acmekit.builders.config import ReplayConfig
from acmekit.builders.dqn import DQNBuilder, DQNConfig
from acmekit.builders.sac import SACBuilder, SACConfig
from acmekit.settings import setting

__all__ = ["Builder", "DQNBuilder", "DQNConfig", "ReplayConfig", "SACBuilder", "SACConfig", "setting"]
