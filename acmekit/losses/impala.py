"""The public path of IMPALA's loss terms."""

from acmekit.builders.impala.loss import vtrace

__all__ = ["vtrace"]
