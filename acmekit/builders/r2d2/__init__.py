"""R2D2 (Kapturowski et al., 2019)."""

from acmekit.builders.r2d2.builder import R2D2Builder
from acmekit.builders.r2d2.config import R2D2Config

__all__ = ["R2D2Builder", "R2D2Config"]
