"""Numbered checkpoints, each a directory that appears whole or not at all."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from acmekit.errors import UsageError
from acmekit.runs import serialisation
from acmekit.runs.migrate import FORMAT_VERSION, require_known_format
from acmekit.system import files
from acmekit.trees import Nest
from acmekit.types import Counts

_log = logging.getLogger(__name__)

_INDEX = "checkpoint.json"
_POLICY = "policy.safetensors"
_LEARNER = "learner.safetensors"
_OPPONENTS = "opponents.safetensors"
# The newest, and one to fall back on if that is damaged.
_FOR_RESUMING = 2


class Checkpoint(NamedTuple):
    """One checkpoint, read into memory and checked against its checksums.

    Attributes:
        path: Its directory.
        progress: The run's counters, training time and scores when it was saved.
        contents: The bytes of each file of arrays, by the file's name.
    """

    path: Path
    progress: dict[str, Any]
    contents: dict[str, bytes]

    def policy(self) -> Nest:
        """The saved variables of the policy, which are all that acting needs."""
        return serialisation.deserialise_with_structure(self.contents[_POLICY]).pytree

    def opponents(self) -> list[Nest]:
        """The saved pool of a self-play run. Any other run has none."""
        content = self.contents.get(_OPPONENTS)
        return serialisation.deserialise_with_structure(content).pytree if content else []

    def learner_state(self, template: Nest) -> Nest:
        """The learner's saved state, in the structure of `template`, which is a new learner's `save()`."""
        if _LEARNER not in self.contents:
            raise UsageError(f"{self.path} holds no learner state, as its learner has no save().\nStart a new run.")
        return serialisation.deserialise_into(template, self.contents[_LEARNER])


class Checkpoints:
    """A folder of checkpoints numbered from 1, of which the newest `keep` are kept. With None, all are."""

    def __init__(self, folder: Path, keep: int | None = 2) -> None:
        self.folder = folder
        self._keep = keep

    def _paths(self) -> list[Path]:
        numbered = [path for path in self.folder.glob("[0-9]*") if path.name.isdecimal()]
        return sorted(numbered, key=lambda path: int(path.name))

    def count(self) -> int:
        """The number of the newest checkpoint, which counts those since removed too. 0 when there is none."""
        return max((int(path.name) for path in self._paths()), default=0)

    def newest_counts(self) -> Counts:
        """The steps and updates at the newest checkpoint, without reading its arrays. 0 when that does not say."""
        paths = self._paths()
        return (_counts_at(paths[-1]) if paths else None) or Counts()

    def has_learner_state(self) -> bool:
        """Whether training can resume from the newest checkpoint, without reading its arrays."""
        return any((path / _LEARNER).exists() for path in self._paths()[-1:])

    def counts(self) -> dict[Path, Counts]:
        """The steps and updates at each checkpoint that says so, oldest first, without reading its arrays."""
        return {path: counts for path in self._paths() if (counts := _counts_at(path))}

    def save(
        self,
        progress: dict[str, Any],
        policy: Nest,
        learner_state: Nest = None,
        *,
        is_interim: bool = False,
        opponents: Sequence[Nest] = (),
    ) -> None:
        """Writes the next checkpoint, and then removes those that are too old to keep.

        Args:
            progress: The run's counters, training time and scores, in values that JSON can hold.
            policy: The variables that acting needs.
            learner_state: What the learner's `save()` returned. Without it, training cannot resume from here.
            is_interim: Whether it is only for resuming. It then displaces no other, and goes once two are newer.
            opponents: In self-play, the pool of earlier weights.
        """
        contents = {_POLICY: serialisation.serialise_with_structure(policy)}
        if learner_state is not None:
            contents[_LEARNER] = serialisation.serialise(learner_state)
        if opponents:
            contents[_OPPONENTS] = serialisation.serialise_with_structure(list(opponents))
        index: dict[str, object] = {
            "format_version": FORMAT_VERSION,
            "progress": progress,
            "sha256": {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()},
        }
        if is_interim:
            index["interim"] = True
        for leftover in self.folder.glob(".*partial"):  # Of a save that was killed.
            shutil.rmtree(leftover, ignore_errors=True)
        with files.atomic_directory(self.folder / f"{self.count() + 1:06}") as folder:
            for name, content in contents.items():
                with files.atomic_write(folder / name) as file:
                    file.write(content)
            files.write_json(folder / _INDEX, index | {"checksum": _checksum(index)})
        for path in self._surplus():
            # Renamed first, as a kill during the removal must not leave half a checkpoint under a number.
            shutil.rmtree(path.rename(self.folder / ".partial"))

    def _surplus(self) -> list[Path]:
        paths = self._paths()
        # Each save removes the interim one that has grown too old, so there are none further back.
        interim = [path for path in paths[-_FOR_RESUMING - 1 :] if files.read_json(path / _INDEX).get("interim")]
        lasting = [path for path in paths if path not in interim]
        too_old = [path for path in interim if path not in paths[-_FOR_RESUMING:]]
        return too_old + (lasting[: -self._keep] if self._keep else [])

    def nearest(self, position: int, is_offline: bool) -> Checkpoint | None:
        """The undamaged checkpoint nearest to this step or, offline, this update. The later one wins a tie."""
        distances = {path: abs(counts.position(is_offline) - position) for path, counts in self.counts().items()}
        for path in sorted(distances, key=lambda path: (distances[path], -int(path.name))):
            try:
                return _read(path)
            except _Damaged as fault:
                if os.path.lexists(path):  # Or else a live run has replaced it since the listing.
                    _log.warning(f"checkpoint {path} is damaged ({fault}); using the next nearest")
        return None

    def latest(self, set_aside: bool = False) -> Checkpoint | None:
        """The newest undamaged checkpoint, or None when none was written. Raises `UsageError` if all are damaged.

        Args:
            set_aside: Whether to rename newer, damaged checkpoints, so that they do not count among those kept.
        """
        damaged: list[tuple[Path, str]] = []
        for path in reversed(self._paths()):
            try:
                checkpoint = _read(path)
            except _Damaged as error:
                if not os.path.lexists(path):
                    return self.latest(set_aside)  # A live run has replaced it since the listing.
                damaged.append((path, str(error)))
                continue
            for bad, fault in damaged:
                _log.warning(f"checkpoint {bad} is damaged ({fault}); using the one before, {path.name}")
                if set_aside:
                    aside = bad.with_name(f"damaged-{bad.name}")
                    shutil.rmtree(aside, ignore_errors=True)
                    bad.rename(aside)
            return checkpoint
        if damaged:
            faults = "; ".join(f"{path.name}: {fault}" for path, fault in damaged)
            raise UsageError(
                f"every checkpoint in {self.folder} is damaged ({faults}).\nRestore a copy, or start a new run."
            )
        return None


def _counts_at(path: Path) -> Counts | None:
    progress = files.read_json(path / _INDEX).get("progress")
    if not isinstance(progress, dict):
        return None
    steps, updates = progress.get("actor_steps", 0), progress.get("learner_steps", 0)
    return Counts(steps, updates) if isinstance(steps, int) and isinstance(updates, int) else None


def _checksum(index: Mapping[str, object]) -> str:
    return hashlib.sha256(json.dumps(index, sort_keys=True).encode()).hexdigest()


class _Damaged(Exception):
    """Says what is wrong with a checkpoint."""


def _read(path: Path) -> Checkpoint:
    index = files.read_json(path / _INDEX)
    require_known_format(index, path)
    if index.pop("checksum", None) != _checksum(index):
        raise _Damaged(f"{_INDEX} is missing or altered")
    contents = {}
    for name, digest in index["sha256"].items():
        try:
            contents[name] = (path / name).read_bytes()
        except OSError:
            raise _Damaged(f"{name} cannot be read") from None
        if hashlib.sha256(contents[name]).hexdigest() != digest:
            raise _Damaged(f"{name} does not match its checksum")
    return Checkpoint(path, index["progress"], contents)
