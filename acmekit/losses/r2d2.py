"""The public path of R2D2's loss terms."""

from acmekit.builders.r2d2.loss import priority, rescale, td_errors, unrescale

__all__ = ["priority", "rescale", "td_errors", "unrescale"]
