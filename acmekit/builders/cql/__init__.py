"""Conservative Q-learning."""

from acmekit.builders.cql.builder import CQLBuilder
from acmekit.builders.cql.config import CQLConfig

__all__ = ["CQLBuilder", "CQLConfig"]
