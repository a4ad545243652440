"""What every engine agrees on: a table's record, its rate limiter, its signature, its frames and its samples.

These modules are plain data and arithmetic. They import no threads, files or engines.
"""

from acmekit.replay.spec.limiter import RateLimiter
from acmekit.replay.spec.table import Selector, TableInfo

__all__ = ["RateLimiter", "Selector", "TableInfo"]
