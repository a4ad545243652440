"""JAX's persistent cache of compiled code: where it lies, how large it may grow, and its repair.

JAX's own size limit is not used. It takes a lock on every read, and raises on an entry that a kill left half written.
"""

import contextlib
import glob
import os
import platform
import re
import warnings
from pathlib import Path
from typing import Any

MAX_BYTES = 256 * 2**20
_FOLDER_VARIABLE = "JAX_COMPILATION_CACHE_DIR"
_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '([^']+)'")


def turn_on() -> None:
    """Turns the cache on, unless the user has chosen. The code suits one CPU, so each host has its own folder."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "acmekit")
    if not {_FOLDER_VARIABLE, "JAX_ENABLE_COMPILATION_CACHE"} & os.environ.keys() and root.is_absolute():
        folder = root / platform.node()
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.environ[_FOLDER_VARIABLE] = str(folder)
            os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
            trim(root)


def trim(root: Path, max_bytes: int = MAX_BYTES) -> None:
    """Deletes the least recently used entries of all hosts, until the rest fit. A run that misses one compiles it."""
    entries = []
    for path in root.glob("*/*-cache"):
        with contextlib.suppress(OSError):  # Another process may be doing the same.
            facts = path.stat()
            entries.append((max(facts.st_atime, facts.st_mtime), facts.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > max_bytes:
            _delete(path)


def repair_when_unreadable() -> None:
    """From now on, an entry that JAX warns it cannot read is deleted in silence, so that JAX writes it afresh."""
    show_others = warnings.showwarning

    def show(message: Warning | str, *arguments: Any, **options: Any) -> None:
        match = _UNREADABLE.match(str(message))
        if not (match and _delete_entries_of(match[1])):
            show_others(message, *arguments, **options)

    warnings.showwarning = show
    warnings.filterwarnings("always", _UNREADABLE.pattern)


def _delete_entries_of(name: str) -> bool:
    """Deletes a key's entry, or all those of a compiled function, and says whether they are gone."""
    folder = os.environ.get(_FOLDER_VARIABLE, "")
    if not os.path.isdir(folder):
        return False
    deleted = [_delete(path) for path in Path(folder).glob(f"{glob.escape(name)}-*cache")]
    return all(deleted)


def _delete(entry: Path) -> bool:
    try:
        entry.unlink(missing_ok=True)
        entry.with_name(entry.name.removesuffix("-cache") + "-atime").unlink(missing_ok=True)
    except OSError:
        return False
    return True
