"""Losses as pure functions of network outputs, one module per agent."""

from acmekit.losses import dqn, sac
from acmekit.losses.weights import importance_weights

__all__ = ["dqn", "importance_weights", "sac"]
