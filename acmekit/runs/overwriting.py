"""Replaces the run in a directory by a new one, and leaves the user's own files there alone."""

import contextlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from acmekit.runs.directory import RunDirectory, delete

_ASIDE = ".overwritten"
# config.json is last, so that after a kill the directory still counts as a run, and can be overwritten again.
_WHOLE_ENTRIES = (
    "checkpoints",
    "metrics",
    "tensorboard",
    "replay",
    "nodes",
    "status.json",
    "summary.json",
    "config.json",
)
# A scheduler may write to logs/, and a project may keep its source in code/.
_OWN_NAMES = {
    "logs": re.compile(r"(run|traceback|learner|evaluator|replay|launchpad|ray|actor_\d+)\.log"),
    "code": re.compile(r"[0-9a-f]{12}"),
}


@contextlib.contextmanager
def replacing_run(directory: RunDirectory) -> Iterator[None]:
    """A block in which the directory's run is out of the way. It comes back unless the block leaves another there."""
    aside = directory.path / _ASIDE
    shutil.rmtree(aside, ignore_errors=True)
    entries = _entries_of(directory)
    try:
        for entry in entries:
            _move(directory.path / entry, aside / entry)
        yield
    finally:
        is_replaced = directory.holds_run() and (aside / "config.json").exists()
        if not is_replaced:
            for entry in entries:
                if (aside / entry).exists():
                    _move(aside / entry, directory.path / entry)
        shutil.rmtree(aside, ignore_errors=True)


def _entries_of(directory: RunDirectory) -> list[Path]:
    """The run's own files and folders, by their paths within its directory."""
    entries = []
    for folder, pattern in _OWN_NAMES.items():
        names = [path.name for path in (directory.path / folder).glob("*")]
        entries += [Path(folder, name) for name in names if pattern.fullmatch(name)]
    return entries + [Path(name) for name in _WHOLE_ENTRIES if (directory.path / name).exists()]


def _move(source: Path, target: Path) -> None:
    delete(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    source.rename(target)
