"""Losses as pure functions of network outputs, one module per agent."""

from acmekit.losses import cql, distributional, dqn, impala, maddpg, ppo, r2d2, sac
from acmekit.losses.returns import masked_mean, n_step_returns
from acmekit.losses.weights import importance_weights

__all__ = [
    "cql",
    "distributional",
    "dqn",
    "impala",
    "importance_weights",
    "maddpg",
    "masked_mean",
    "n_step_returns",
    "ppo",
    "r2d2",
    "sac",
]
