"""Whose a source file is: acmekit's, a library's or the user's."""

import csv
import functools
import os
from importlib import metadata
from pathlib import Path

__all__: list[str] = []

_OUR_FOLDER = os.path.dirname(__file__) + os.sep
_PYTHONS_FOLDER = os.path.dirname(os.__file__) + os.sep
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


def is_our_file(path: str | Path) -> bool:
    return str(path).startswith(_OUR_FOLDER)


def is_users_file(path: str | Path) -> bool:
    """Whether a file is Python source that belongs neither to acmekit, nor to Python, nor to an installed package."""
    return str(path).endswith(".py") and not is_our_file(path) and not _is_installed(Path(path))


def _is_installed(path: Path) -> bool:
    if str(path).startswith(_PYTHONS_FOLDER) or _LIBRARY_FOLDERS.intersection(path.parts):
        return True
    # `pip install --target` installs into any folder, even beside the user's own files.
    return any(path.relative_to(folder).as_posix() in _installed_in(folder) for folder in path.parents)


@functools.cache
def _installed_in(folder: Path) -> set[str]:
    """The paths, from this folder, of the files that an installer says it has put there."""
    # Not `Distribution.files`, which also lists the sources of a project that is being developed in place.
    records = [each.read_text("RECORD") or "" for each in metadata.distributions(path=[str(folder)])]
    return {row[0] for record in records for row in csv.reader(record.splitlines()) if row}
