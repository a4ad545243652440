"""Soft actor-critic (Haarnoja et al., 2018)."""

from acmekit.builders.sac.builder import SACBuilder
from acmekit.builders.sac.config import SACConfig

__all__ = ["SACBuilder", "SACConfig"]
