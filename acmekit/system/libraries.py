"""Installed libraries: their versions, and a quicker way to import the large ones."""

import contextlib
import gc
from collections.abc import Iterator
from importlib import metadata


def installed_version(distribution: str) -> str | None:
    """The version of a distribution, found without importing it, or None when it is not installed."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


@contextlib.contextmanager
def importing_libraries() -> Iterator[None]:
    """Pauses the garbage collector for a block of imports, and then freezes every object that exists.

    A library's objects live as long as the process. The collector would go over them again and again, which takes a
    quarter of the time in which JAX and TensorFlow load. It affects a whole process, so only entry points use it.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
