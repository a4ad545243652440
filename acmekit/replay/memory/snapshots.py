"""The memory engine's tables in one zip file: `tables.json`, and each table's items as numbered .npy arrays."""

import dataclasses
import json
import os
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from acmekit.errors import UsageError
from acmekit.replay import signatures
from acmekit.replay.memory.table import MemoryTable
from acmekit.replay.tables import TableInfo, differences
from acmekit.trees import Nest

_INDEX, _FORMAT_VERSION = "tables.json", 1
_DAMAGE = (OSError, EOFError, KeyError, ValueError, TypeError, NotImplementedError, zipfile.BadZipFile)


def save(path: Path, tables: Mapping[str, MemoryTable], declared: Mapping[str, Nest]) -> None:
    """Leaves either the old file or the new one."""
    partial, entries = path.with_name(f".{path.name}.partial"), []
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(partial, "wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                for number, (name, table) in enumerate(tables.items()):
                    parts = 0
                    for parts, arrays in enumerate(table.export(), 1):
                        with archive.open(f"{number}/{parts}", "w", force_zip64=True) as member:
                            for array in arrays:
                                np.lib.format.write_array(member, array, allow_pickle=False)
                    signature = signatures.to_json(declared.get(name))
                    entries.append(dataclasses.asdict(table.info()) | {"signature": signature, "parts": parts})
                archive.writestr(_INDEX, json.dumps({"format_version": _FORMAT_VERSION, "tables": entries}))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def contents(path: Path) -> list[tuple[TableInfo, Nest, int]]:
    """Each saved table's settings and counts, its signature, and its number of parts."""
    try:
        with zipfile.ZipFile(path) as archive:
            index = json.loads(archive.read(_INDEX))
        if index["format_version"] > _FORMAT_VERSION:
            raise ValueError("a newer acmekit wrote it")
        return [_entry(**entry) for entry in index["tables"]]
    except _DAMAGE as error:
        raise _unreadable(path, error) from None


def _entry(signature: Any, parts: int, **fields: Any) -> tuple[TableInfo, Nest, int]:
    nest = None if signature is None else signatures.from_json(signature)
    return TableInfo(signature=None if nest is None else signatures.columns(nest), **fields), nest, parts


def load(path: Path, tables: Mapping[str, MemoryTable], declare: Callable[[str, Nest], None]) -> None:
    """Fills empty tables. `declare` gives a table that has no signature the saved one."""
    for number, (saved, signature, parts) in enumerate(contents(path)):
        table = tables.get(saved.name)
        if table and table.settings.signature is None and signature is not None:
            declare(saved.name, signature)
        if table is None or differences(saved, table.settings):
            changes = differences(saved, table.settings) if table else "it is no longer declared"
            raise UsageError(
                f"table {saved.name!r} has other settings in the replay snapshot: {changes}.\n"
                f"Go back to those settings. To start with empty tables, delete {path}."
            )
        try:
            with zipfile.ZipFile(path) as archive:
                for part in range(1, parts + 1):
                    with archive.open(f"{number}/{part}") as member:
                        table.restore([np.lib.format.read_array(member) for _ in range(2 + len(saved.signature or ()))])
        except _DAMAGE as error:
            raise _unreadable(path, error) from None
        table.inserts, table.samples = saved.inserts, saved.samples


def _unreadable(path: Path, error: Exception) -> UsageError:
    return UsageError(f"the replay snapshot {path} does not load: {error}\nTo start with empty tables, delete it.")
