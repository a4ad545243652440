"""The places in a run directory, and its lock."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from acmekit.errors import UsageError
from acmekit.runs import files
from acmekit.runs.checkpoints import Checkpoint, Checkpoints

_OWN_ENTRIES = (
    "config.json",
    "status.json",
    "summary.json",
    "logs",
    "metrics",
    "tensorboard",
    "nodes",
    "replay",
    ".lock",
)


class RunDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(Path(path).expanduser()))
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.best = Checkpoints(self.path / "checkpoints" / "best", keep=1)
        # A directory of its own, because Reverb deletes whatever lies beside its newest checkpoint.
        self.snapshots = self.path / "replay" / "snapshots"

    def __str__(self) -> str:
        return str(self.path)

    def holds_run(self) -> bool:
        return os.path.exists(self.path / "config.json")

    def config(self) -> dict[str, Any]:
        path = self.path / "config.json"
        if not self.holds_run():
            raise UsageError(f"{self} holds no run: it has no config.json.\nGive the directory that training printed.")
        config = files.read_json(path)
        files.require_known_format(config, path)
        if not config.keys() >= {"format_version", "builder", "environment", "spaces", "options"}:
            raise UsageError(
                f"{path} is damaged, or was not written by acmekit.\nRestore a copy, or use another --out."
            )
        return config

    def required_checkpoint(self, best: bool = False) -> Checkpoint:
        self.config()
        if checkpoint := (self.best if best else self.checkpoints).latest():
            return checkpoint
        if best:
            raise UsageError(f"{self} has no best policy, as it was never evaluated.\nUse its final weights.")
        raise UsageError(f"{self} has no checkpoint yet.\nWait for its first, or run `acmekit resume` on it.")

    def has_snapshot(self) -> bool:
        return any(self.snapshots.glob("*/DONE"))

    def read(self, name: str) -> dict[str, Any]:
        """One of the JSON files, or an empty dictionary while there is none."""
        return files.read_json(self.path / f"{name}.json")

    def write(self, name: str, content: dict[str, Any], durable: bool = True) -> None:
        path = self.path / f"{name}.json"
        path.parent.mkdir(exist_ok=True)
        files.write_json(path, content, durable)

    def remove(self, name: str) -> None:
        (self.path / f"{name}.json").unlink(missing_ok=True)

    def log(self, name: str) -> Path:
        (self.path / "logs").mkdir(exist_ok=True)
        return self.path / "logs" / f"{name}.log"

    @contextlib.contextmanager
    def lock(self, name: str = ".lock") -> Iterator[None]:
        """Creates the directory and keeps others out. The kernel frees the lock of a process that dies."""
        with contextlib.ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                fcntl.flock(stack.enter_context(open(self.path / name, "a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(f"another process is using {self}.\nStop it first, or use another --out.") from None
            except OSError as error:
                raise UsageError(f"cannot write to {self}: {error.strerror}.\nUse another --out.") from None
            yield

    @contextlib.contextmanager
    def undone_if_refused(self) -> Iterator[None]:
        """Takes back what a new run wrote when it is refused, so that the corrected command can use the same path."""
        before = set(os.listdir(self.path)) - {".lock"}
        try:
            yield
        except UsageError:
            if "config.json" not in before and not self.checkpoints.folder.exists():
                for path in (self.path / name for name in _OWN_ENTRIES if name not in before):
                    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
                with contextlib.suppress(OSError):
                    self.path.rmdir()
            raise
