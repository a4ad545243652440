"""Gymnasium, PettingZoo and dm_env environments behind one interface, alone or in batches."""

from acmekit.envs.adapters import Environment
from acmekit.envs.batch import EnvironmentBatch
from acmekit.envs.factories import adapt, make_batch, make_environment
from acmekit.envs.named import NamedEnvironment
from acmekit.envs.spaces import Space, Spaces

__all__ = [
    "Environment",
    "EnvironmentBatch",
    "NamedEnvironment",
    "Space",
    "Spaces",
    "adapt",
    "make_batch",
    "make_environment",
]
