"""The memory engine's tables in one zip file: `tables.json`, and each table's items as numbered .npy arrays.

From format 2 on, the frames of images are saved once each, and the items hold their numbers. A change in how
`replay/frames.py` splits a field therefore needs a new format.
"""

import dataclasses
import json
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from acmekit.errors import UsageError
from acmekit.replay import signatures
from acmekit.replay.memory.frame_stores import FrameStore
from acmekit.replay.memory.table import MemoryTable
from acmekit.replay.spec import TableInfo, differences
from acmekit.replay.tables import signature as make_signature
from acmekit.trees import Nest

_INDEX = "tables.json"
_FORMAT_VERSION = 2
_ARRAYS_PER_FRAME_PART = 3
_DAMAGE = (OSError, EOFError, KeyError, ValueError, TypeError, NotImplementedError, zipfile.BadZipFile)


class UnusableSnapshot(UsageError):
    """A snapshot that is damaged, or holds other tables. The message's first line is the cause."""


class SavedTable(NamedTuple):
    """One table's entry in a snapshot."""

    info: TableInfo
    signature: Nest
    parts: int
    """The number of files over which its items are spread."""
    frame_parts: Sequence[int]
    """The same for each of its stores of frames. There are none in format 1, whose items hold whole images."""


def save(path: Path, tables: Mapping[str, MemoryTable], declared: Mapping[str, Nest]) -> None:
    """Writes the tables, with their `declared` signatures. A kill leaves either the old file or the new one."""
    partial = path.with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(partial, "wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                entries = []
                for number, (name, table) in enumerate(tables.items()):
                    entries.append(_write_table(archive, number, table, declared.get(name)))
                archive.writestr(_INDEX, json.dumps({"format_version": _FORMAT_VERSION, "tables": entries}))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _write_table(archive: zipfile.ZipFile, number: int, table: MemoryTable, signature: Nest) -> dict[str, object]:
    """Returns the table's entry in the index."""
    entry = dataclasses.asdict(table.info())
    entry["signature"] = signatures.to_json(signature)
    entry["parts"] = _write_parts(archive, str(number), table.export())
    entry["frame_parts"] = [
        _write_parts(archive, _frames_folder(number, store), store.export()) for store in table.own_frame_stores()
    ]
    return entry


def _frames_folder(number: int, store: FrameStore) -> str:
    return f"{number}/frames-{store.frame_bytes}"


def _write_parts(archive: zipfile.ZipFile, folder: str, parts: Iterable[list[np.ndarray]]) -> int:
    """Returns the number of parts."""
    count = 0
    for arrays in parts:
        count += 1
        with archive.open(f"{folder}/{count}", "w", force_zip64=True) as member:
            for array in arrays:
                np.lib.format.write_array(member, array, allow_pickle=False)
    return count


def contents(path: Path) -> list[SavedTable]:
    """The tables in a snapshot, without their items."""
    try:
        with zipfile.ZipFile(path) as archive:
            index = json.loads(archive.read(_INDEX))
        if index["format_version"] > _FORMAT_VERSION:
            raise ValueError("a newer acmekit wrote it")
        return [_saved_table(**entry) for entry in index["tables"]]
    except _DAMAGE as error:
        raise _unreadable(path, error) from None


def _saved_table(signature: object, parts: int, frame_parts: Sequence[int] = (), **fields: Any) -> SavedTable:
    if signature is None:
        return SavedTable(TableInfo(signature=None, **fields), None, parts, frame_parts)
    nest = make_signature(signatures.from_json(signature))
    return SavedTable(TableInfo(signature=signatures.columns(nest), **fields), nest, parts, frame_parts)


def load(path: Path, tables: Mapping[str, MemoryTable], declare: Callable[[str, Nest], None]) -> None:
    """Fills empty tables from a snapshot. `declare(name, signature)` is called for a table that has no signature."""
    for number, saved in enumerate(contents(path)):
        name = saved.info.name
        if name not in tables:
            raise _other_settings(path, name, "it is no longer declared")
        table = tables[name]
        if table.settings.signature is None and saved.signature is not None:
            declare(name, saved.signature)
        if changes := differences(saved.info, table.settings):
            raise _other_settings(path, name, changes)
        _read_items(path, number, saved, table)
        table.inserts = saved.info.inserts
        table.samples = saved.info.samples


def _read_items(path: Path, number: int, saved: SavedTable, table: MemoryTable) -> None:
    arrays_per_part = 2 + len(saved.info.signature or ())  # The priorities and the times sampled come first.
    try:
        with zipfile.ZipFile(path) as archive:
            if saved.frame_parts:
                for store, count in zip(table.own_frame_stores(), saved.frame_parts, strict=True):
                    for part in _read_parts(archive, _frames_folder(number, store), count, _ARRAYS_PER_FRAME_PART):
                        store.restore(part)
            for part in _read_parts(archive, str(number), saved.parts, arrays_per_part):
                table.restore(part, has_whole_images=not saved.frame_parts)
    except _DAMAGE as error:
        raise _unreadable(path, error) from None


def _read_parts(archive: zipfile.ZipFile, folder: str, count: int, arrays_per_part: int) -> Iterator[list[np.ndarray]]:
    for part in range(1, count + 1):
        with archive.open(f"{folder}/{part}") as member:
            yield [np.lib.format.read_array(member) for _ in range(arrays_per_part)]


def _other_settings(path: Path, name: str, changes: str) -> UnusableSnapshot:
    return UnusableSnapshot(
        f"table {name!r} has other settings in the replay snapshot: {changes}.\n"
        f"Go back to those settings. To start with empty tables, delete {path}."
    )


def _unreadable(path: Path, error: Exception) -> UnusableSnapshot:
    return UnusableSnapshot(
        f"the replay snapshot {path} does not load: {error}\nTo start with empty tables, delete it."
    )
