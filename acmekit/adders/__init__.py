"""Adders turn the steps of one environment, or of a batch, into replay items."""

from acmekit.adders.base import BatchAdder
from acmekit.adders.n_step import NStepAdder

__all__ = ["BatchAdder", "NStepAdder"]
