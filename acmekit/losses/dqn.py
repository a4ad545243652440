"""The public path of DQN's loss terms."""

from acmekit.builders.dqn.loss import munchausen_reward, td_error

__all__ = ["munchausen_reward", "td_error"]
