"""Atomic writes, after which a reader or a kill finds the old content or the new but never a part, and JSON files."""

import contextlib
import functools
import inspect
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

Record = TypeVar("Record")

_signature: Callable[[type], inspect.Signature] = functools.cache(inspect.signature)


@contextlib.contextmanager
def atomic_write(
    path: Path, *, durable: bool = True, private: bool = False, sole_writer: bool = False
) -> Iterator[BinaryIO]:
    """Opens a temporary file that replaces `path` if the block ends without an error.

    Args:
        path: The file to replace or create. Its folder must exist.
        durable: Whether to wait until the content is on the disk.
        private: Whether only its owner may read it.
        sole_writer: Whether no other process writes this path. The temporary file then has a fixed name, so that kills
            leave at most one behind.
    """
    partial = path.with_name(f".{path.name}.partial" if sole_writer else f".{path.name}.{os.getpid()}.partial")
    try:
        with open(partial, "wb", opener=functools.partial(os.open, mode=0o600 if private else 0o666)) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_directory(path: Path) -> Iterator[Path]:
    """Makes a temporary directory that is renamed to `path`, which must be absent or empty, if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", suffix=".partial", dir=path.parent) as staging:
        partial = Path(staging, path.name)  # The staging directory itself is private.
        partial.mkdir()
        yield partial
        sync_directory(partial)
        partial.replace(path)
    sync_directory(path.parent)


def sync_directory(path: Path) -> None:
    """Puts a directory's list of names on the disk, so that a new or renamed entry survives a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_json(path: Path, value: object, *, durable: bool = True, private: bool = False) -> None:
    """Writes a value as indented JSON, with `atomic_write`."""
    with atomic_write(path, durable=durable, private=private) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file, or an empty dictionary when the file is missing, damaged or holds something else."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def from_json(cls: type[Record], values: Mapping[str, object]) -> Record:
    """A dataclass from a JSON object. Keys that it lacks are ignored, and fields that are absent keep their default."""
    names = _signature(cls).parameters
    return cls(**{name: value for name, value in values.items() if name in names})
