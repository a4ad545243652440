"""DQN (Mnih et al., 2015), with double Q, a dueling head, n-step returns and prioritised replay."""

from acmekit.builders.dqn.builder import DQNBuilder
from acmekit.builders.dqn.config import DQNConfig

__all__ = ["DQNBuilder", "DQNConfig"]
