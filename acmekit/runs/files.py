"""Writes that leave either the old file or the new one, and the format's version."""

import functools
import inspect
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from acmekit.errors import UsageError

FORMAT_VERSION = 2

Record = TypeVar("Record")

_signature: Callable[[type], inspect.Signature] = functools.cache(inspect.signature)


def write_atomically(path: Path, content: bytes, durable: bool = True, private: bool = False) -> None:
    """Replaces a file in one move, so that a reader sees either the old content or the new.

    With `durable`, the content is on the disk, not only in the system's cache, when this returns. With
    `private`, only its owner can read it.
    """
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with open(partial, "wb", opener=functools.partial(os.open, mode=0o600 if private else 0o666)) as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: object, durable: bool = True, private: bool = False) -> None:
    """Writes a value as indented JSON, by way of `write_atomically`."""
    write_atomically(path, json.dumps(value, indent=1).encode() + b"\n", durable, private)


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file, or an empty dictionary when the file is missing, damaged or holds something else."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def sync_directory(path: Path) -> None:
    """Puts a directory's list of names on the disk, so that a new or renamed entry survives a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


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
