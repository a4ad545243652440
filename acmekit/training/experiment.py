"""Moved to `acmekit.config.experiment`."""

from acmekit.config.experiment import Experiment, as_callbacks

__all__ = ["Experiment", "as_callbacks"]
