"""Moved to `record`."""

from acmekit.runs.record import BuilderRecord, Change, FactoryRecord
from acmekit.runs.record import RunRecord as RunRecord

__all__ = ["BuilderRecord", "Change", "FactoryRecord", "RunRecord"]
