"""Proximal policy optimisation."""

from acmekit.builders.ppo.builder import PPOBuilder
from acmekit.builders.ppo.config import PPOConfig

__all__ = ["PPOBuilder", "PPOConfig"]
