"""The format's version, and dataclasses from JSON."""

import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from acmekit.errors import UsageError

FORMAT_VERSION = 2

Record = TypeVar("Record")

_signature: Callable[[type], inspect.Signature] = functools.cache(inspect.signature)


def require_known_format(content: Mapping[str, object], path: Path) -> None:
    """Raises `UsageError` if `content`, read from `path`, has a newer format than this acmekit reads."""
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {version}, but this acmekit reads up to {FORMAT_VERSION}.\nUpgrade acmekit."
        )


def from_json(cls: type[Record], values: Mapping[str, object]) -> Record:
    """A dataclass from a JSON object. Keys that it lacks are ignored, and fields that are absent keep their default."""
    names = _signature(cls).parameters
    return cls(**{name: value for name, value in values.items() if name in names})
