"""IMPALA (Espeholt et al., 2018)."""

from acmekit.builders.impala.builder import IMPALABuilder
from acmekit.builders.impala.config import IMPALAConfig

__all__ = ["IMPALABuilder", "IMPALAConfig"]
