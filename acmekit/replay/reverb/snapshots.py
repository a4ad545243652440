"""A folder of Reverb's checkpoints, which acmekit numbers, chooses from and prunes.

Reverb names a checkpoint after the local time, and finds the newest by globbing its folder and sorting the names. That
fails when the clock goes back or the path has a bracket. So it writes into a staging folder, and looks for nothing.
"""

import contextlib
import datetime
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

_STAGING = ".staging"
_DONE = "DONE"
_GLOB_CHARACTERS = frozenset("*?[\\")


def newest(folder: Path) -> Path | None:
    """The latest complete checkpoint in the folder, if there is one."""
    return max(_complete(folder / _STAGING) or _complete(folder), key=_age_order, default=None)


def _complete(folder: Path) -> list[Path]:
    return [marker.parent for marker in folder.glob(f"*/{_DONE}")]


def _age_order(checkpoint: Path) -> tuple[int, float, str]:
    """Numbered checkpoints follow those that still have Reverb's names, which are times with their time zone."""
    name = checkpoint.name
    if name.isdecimal():
        return 2, int(name), name
    try:
        return 1, datetime.datetime.fromisoformat(re.sub(r"\.\d+", "", name)).timestamp(), name
    except ValueError:
        return 0, 0, name


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[str]:
    """The path of an empty place for Reverb to write to, until the block ends. It has no glob characters."""
    path = folder.resolve() / _STAGING
    if left_over := newest(path):
        keep(left_over)
    shutil.rmtree(path, ignore_errors=True)
    awkward = [each for each in (path, *path.parents) if _GLOB_CHARACTERS.intersection(each.name)]
    if not awkward:
        yield str(path)
        return
    # The kernel's link to an open folder needs no other folder, and goes away however this process ends.
    awkward[0].mkdir(parents=True, exist_ok=True)
    descriptor = os.open(awkward[0], os.O_RDONLY)
    try:
        yield str(Path("/proc/self/fd").resolve() / str(descriptor) / path.relative_to(awkward[0]))
    finally:
        os.close(descriptor)


def keep(checkpoint: Path) -> Path:
    """Gives a staged checkpoint the next number, deletes the earlier ones, and returns where it now is.

    One that is not staged, or cannot be seen from this host, is left as it is. Its server keeps it at its next start.
    """
    if checkpoint.parent.name != _STAGING or not os.path.exists(checkpoint / _DONE):
        return checkpoint
    checkpoint = checkpoint.resolve()
    folder = checkpoint.parent.parent
    earlier = [each for each in folder.iterdir() if (each / _DONE).exists() or (each / "tables.tfrecord").exists()]
    number = 1 + max((int(each.name) for each in folder.iterdir() if each.name.isdecimal()), default=0)
    kept = checkpoint.rename(folder / f"{number:06}")
    for each in earlier:
        shutil.rmtree(each, ignore_errors=True)
    return kept
