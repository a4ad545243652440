"""Writes that leave either the old file or the new one, and the format's version."""

import json
import os
from pathlib import Path
from typing import Any

from acmekit.errors import UsageError

FORMAT_VERSION = 1


def write_atomically(path: Path, content: bytes, durable: bool = True) -> None:
    """With `durable`, the content is on the disk when this returns."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with open(partial, "wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any, durable: bool = True) -> None:
    write_atomically(path, json.dumps(value, indent=1).encode() + b"\n", durable)


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, or an empty one when the file is missing or holds none."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def require_known_format(content: dict[str, Any], path: Path) -> None:
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {version}, but this acmekit reads up to {FORMAT_VERSION}.\nUpgrade acmekit."
        )
