"""The memory engine's tables in one zip file: `tables.json`, and each table's items as numbered .npy arrays.

In format 1 the items hold whole images. In format 2 each frame is saved once, and the items hold the frames' numbers,
so a change in how `spec/frames.py` splits a field needs a new format.
"""

import contextlib
import json
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from acmekit.errors import UsageError
from acmekit.replay.memory.frame_stores import FrameStore
from acmekit.replay.memory.table import MemoryTable
from acmekit.replay.spec.table import TableInfo, differences
from acmekit.system.files import atomic_write
from acmekit.trees import Nest

_INDEX = "tables.json"
_FORMAT_VERSION = 2
_ARRAYS_PER_FRAME_PART = 3
_DAMAGE = (OSError, EOFError, KeyError, ValueError, TypeError, NotImplementedError, zipfile.BadZipFile)


class UnusableSnapshot(UsageError):
    """A snapshot that is damaged, or holds other tables. The message's first line is the cause."""


class _SavedTable(NamedTuple):
    """One table's entry in the index."""

    info: TableInfo
    parts: int
    """The number of files over which its items are spread."""
    frame_parts: list[int] | None
    """The same for each of its frame stores, or None if the items hold whole images."""


def save(path: Path, tables: Iterable[MemoryTable]) -> None:
    """Writes the tables. A kill leaves either the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path, sole_writer=True) as file, zipfile.ZipFile(file, "w") as archive:
        entries = [_write_table(archive, number, table) for number, table in enumerate(tables)]
        archive.writestr(_INDEX, json.dumps({"format_version": _FORMAT_VERSION, "tables": entries}))


def _write_table(archive: zipfile.ZipFile, number: int, table: MemoryTable) -> dict[str, object]:
    """Returns the table's entry in the index."""
    entry = table.info().to_json()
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


def describe_tables(path: Path) -> list[TableInfo]:
    """The settings and counts of the tables in a snapshot."""
    return [saved.info for saved in _read_index(path)]


def load(path: Path, tables: Mapping[str, MemoryTable], set_signature: Callable[[str, Nest], None]) -> None:
    """Fills empty tables from a snapshot. `set_signature(name, signature)` is called for a table that has none."""
    for number, saved in enumerate(_read_index(path)):
        name = saved.info.name
        if name not in tables:
            raise _other_settings(path, name, "it is no longer declared")
        table = tables[name]
        if table.declared.signature is None and saved.info.signature is not None:
            set_signature(name, saved.info.signature)
        if changes := differences(saved.info, table.declared):
            raise _other_settings(path, name, changes)
        with _opened(path) as archive:
            _read_table(archive, number, saved, table)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    """The open archive, in a block that turns any sign of damage into `UnusableSnapshot`."""
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except _DAMAGE as error:
        message = f"the replay snapshot {path} does not load: {error}\nTo start with empty tables, delete it."
        raise UnusableSnapshot(message) from None


def _read_index(path: Path) -> list[_SavedTable]:
    """The snapshot's entries. Only this function looks at its format's version."""
    with _opened(path) as archive:
        index = json.loads(archive.read(_INDEX))
        version = index["format_version"]
        if version > _FORMAT_VERSION:
            raise ValueError("a newer acmekit wrote it")
        saved = []
        for entry in map(dict, index["tables"]):
            parts = entry.pop("parts")
            frame_parts = None if version == 1 else entry.pop("frame_parts")
            saved.append(_SavedTable(TableInfo.from_json(entry), parts, frame_parts))
        return saved


def _read_table(archive: zipfile.ZipFile, number: int, saved: _SavedTable, table: MemoryTable) -> None:
    if saved.frame_parts is not None:
        for store, count in zip(table.own_frame_stores(), saved.frame_parts, strict=True):
            for part in _read_parts(archive, _frames_folder(number, store), count, _ARRAYS_PER_FRAME_PART):
                store.restore(part)
    arrays_per_part = 2 + len(saved.info.columns)
    for priorities, times_sampled, *rows in _read_parts(archive, str(number), saved.parts, arrays_per_part):
        if saved.frame_parts is None:
            rows = table.images.add(rows)
        table.restore([priorities, times_sampled, *rows])
    table.inserts = saved.info.inserts
    table.samples = saved.info.samples


def _read_parts(archive: zipfile.ZipFile, folder: str, count: int, arrays_per_part: int) -> Iterator[list[np.ndarray]]:
    for part in range(1, count + 1):
        with archive.open(f"{folder}/{part}") as member:
            yield [np.lib.format.read_array(member) for _ in range(arrays_per_part)]


def _other_settings(path: Path, name: str, changes: str) -> UnusableSnapshot:
    return UnusableSnapshot(
        f"table {name!r} has other settings in the replay snapshot: {changes}.\n"
        f"Go back to those settings. To start with empty tables, delete {path}."
    )
