"""Moved to `acmekit.config.layers`."""

from acmekit.config.layers import as_wrappers

__all__ = ["as_wrappers"]
