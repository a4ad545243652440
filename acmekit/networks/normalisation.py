"""Moving to `acmekit.normalisers.observations`."""

from acmekit.normalisers.observations import has_units, normalised, unnormalised

__all__ = ["has_units", "normalised", "unnormalised"]
