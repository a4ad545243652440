"""Policies as pure batched functions, the actor that runs any of them, and the environment loop."""

from acmekit.actors.actor import Actor
from acmekit.actors.exploration import epsilon_greedy, exploration_rate
from acmekit.actors.loop import EnvironmentLoop
from acmekit.actors.policy import Policy, PolicyInput, PolicyOutput
from acmekit.actors.recurrent import sequence_policy

__all__ = [
    "Actor",
    "EnvironmentLoop",
    "Policy",
    "PolicyInput",
    "PolicyOutput",
    "epsilon_greedy",
    "exploration_rate",
    "sequence_policy",
]
