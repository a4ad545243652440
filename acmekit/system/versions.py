"""Versions of installed libraries, found without importing them."""

from importlib import metadata


def installed_version(distribution: str) -> str | None:
    """The version of a distribution, or None when it is not installed."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
