"""Replaces the run in a directory by a new one, and leaves the user's own files there alone."""

import contextlib
import logging
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from acmekit.runs.directory import RunDirectory, delete
from acmekit.runs.status import Status

_log = logging.getLogger(__name__)

# Each folder has its own, since one of them may be a link to another disk.
_ASIDE = ".overwritten"
_OWN_NAMES = {
    ".": re.compile(r"status\.json|summary\.json"),
    "checkpoints": re.compile(r"(damaged-)?\d{6,}|best"),
    "metrics": re.compile(r".*\.csv|\.checkpointed|\.wandb-id"),
    "tensorboard": re.compile(r"events\.out\.tfevents\.\d+\.\d+\.\d+"),
    "replay": re.compile(r"snapshots|memory\.zip|snapshot\.json|channels\.json"),
    "logs": re.compile(r"(run|traceback|learner|evaluator|replay|launchpad|ray|actor_\d+)\.log"),
    "nodes": re.compile(r"(learner|evaluator|replay|actor_\d+)\.json"),
    "code": re.compile(r"[0-9a-f]{12}"),
}


@contextlib.contextmanager
def replacing_run(directory: RunDirectory) -> Iterator[None]:
    """A block in which a run has only its config.json. It comes back whole if the block fails before any update."""
    discard_overwritten(directory)
    config = directory.config()
    for name, pattern in _OWN_NAMES.items():
        folder = directory.path / name
        for entry in _entries(folder, pattern):
            (folder / _ASIDE).mkdir(exist_ok=True)
            entry.rename(folder / _ASIDE / entry.name)
    try:
        yield
    except BaseException:
        status = Status.read(directory)
        if not (status and status.learner_steps):
            _put_back(directory)
            directory.write("config", config)
            _log.warning(f"the new run ended before its first update, so the old one stays in {directory}")
        discard_overwritten(directory)
        raise
    discard_overwritten(directory)


def discard_overwritten(directory: RunDirectory) -> None:
    """Deletes what is left of a replaced run, as after a kill."""
    for name in _OWN_NAMES:
        shutil.rmtree(directory.path / name / _ASIDE, ignore_errors=True)


def _put_back(directory: RunDirectory) -> None:
    for name, pattern in _OWN_NAMES.items():
        folder = directory.path / name
        for entry in _entries(folder, pattern):
            delete(entry)
        for entry in _entries(folder / _ASIDE, pattern):
            entry.rename(folder / entry.name)


def _entries(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    return [entry for entry in folder.iterdir() if pattern.fullmatch(entry.name)] if folder.is_dir() else []
