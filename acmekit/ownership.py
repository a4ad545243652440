"""Whose a source file is: acmekit's, a library's or the user's."""

import base64
import contextlib
import functools
import hashlib
import os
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
    # `pip install --target` installs into any folder, and lists even a file of the user's that it has not replaced.
    with contextlib.suppress(OSError):
        return any(_record_line(path, folder) in lines for folder in path.parents if (lines := _record_lines(folder)))
    return False


def _record_line(path: Path, folder: Path) -> bytes:
    """What an installer would have written in its RECORD, had it put this very file in the folder."""
    content = path.read_bytes()
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return os.fsencode(f"{path.relative_to(folder)},sha256={digest},{len(content)}")


@functools.cache
def _record_lines(folder: Path) -> set[bytes]:
    """The lines of the RECORD of every distribution that is installed in this folder."""
    records = filter(Path.is_file, folder.glob("*.dist-info/RECORD"))
    return {line for record in records for line in record.read_bytes().splitlines()}
