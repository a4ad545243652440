"""Behaviour cloning."""

from acmekit.builders.bc.builder import BCBuilder, BCConfig

__all__ = ["BCBuilder", "BCConfig"]
