"""A run directory: where its files are, its lock, and the checks that keep other output from replacing them."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from acmekit.errors import UsageError
from acmekit.runs.checkpoints import Checkpoint, Checkpoints
from acmekit.runs.migrate import require_known_format
from acmekit.system import files, stopping

LEARNER_LOCK = "nodes/.learner.lock"
PREVIOUS = ".overwritten-runs"
"""The folder that keeps the runs which an unfinished one has overwritten."""
DISCARDED = ".overwritten-runs.deleting"
"""That folder, while it is being deleted."""
OWN_ENTRIES = (
    "config.json",
    "status.json",
    "summary.json",
    "code",
    "logs",
    "metrics",
    "tensorboard",
    "nodes",
    "replay",
    ".lock",
    PREVIOUS,
)
"""The names, besides checkpoints/, that belong to the run. Any other name in its directory is the user's."""


class RunDirectory:
    """The folder that holds one run, whether or not it exists yet."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(Path(path).expanduser()))
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.best = Checkpoints(self.path / "checkpoints" / "best", keep=1)
        self.snapshots = self.path / "replay" / "snapshots"
        self.memory_snapshot = self.path / "replay" / "memory.zip"
        # An empty file, there from the first checkpoint on. It tells lost checkpoints from a kill before the first.
        self.checkpoint_mark = self.path / "metrics" / ".checkpointed"

    def __str__(self) -> str:
        return str(self.path)

    def holds_run(self) -> bool:
        """Whether a run has started here."""
        return os.path.exists(self.path / "config.json")

    def require_free(self, may_hold_run: bool) -> None:
        """Raises `UsageError` if a run here would overwrite something."""
        if other := run_that_owns(self.path):
            raise UsageError(f"{self} is among the files of the run in {other}.\nUse another --out.")
        # A scheduler's logs, or a `serve` that started first, are no obstacle. Nor are a killed overwrite's folders.
        names = ("checkpoints", "metrics", "replay", "status.json", "summary.json")
        taken = [name for name in names if os.path.exists(self.path / name)]
        if taken and not self.holds_run() and not (self.path / PREVIOUS).exists():
            raise UsageError(
                f"{self} has no config.json, but has {', '.join(taken)}, which a run would overwrite.\n"
                "Use another --out."
            )
        if self.holds_run() and not may_hold_run:
            raise UsageError(
                f"{self} already holds a run.\n"
                "Add --resume (resume=True in Python) to continue it or --overwrite (overwrite=True) to replace it, "
                "or use another --out."
            )

    def config(self) -> dict[str, Any]:
        """The content of config.json. Raises `UsageError` if it is missing, damaged or of a newer format."""
        path = self.path / "config.json"
        if not self.holds_run():
            way_out = self._restore_hint() or "\nGive the directory that training printed."
            raise UsageError(f"{self} holds no run: it has no config.json.{way_out}")
        if not os.access(path, os.R_OK):
            raise UsageError(f"{path} is private, as it may hold secrets.\nIts owner can share it with chmod.")
        config = files.read_json(path)
        require_known_format(config, path)
        if not config.keys() >= {"format_version", "builder", "environment", "spaces", "options"}:
            raise UsageError(
                f"{path} is damaged, or was not written by acmekit.\nRestore a copy, or use another --out."
            )
        return config

    def required_checkpoint(self, best: bool = False) -> Checkpoint:
        """The latest checkpoint or, with `best`, that of the best evaluation. Raises `UsageError` if there is none."""
        self.config()
        if checkpoint := (self.best if best else self.checkpoints).latest():
            return checkpoint
        if best:
            raise UsageError(f"{self} has no best policy, as it was never evaluated.\nUse its final weights.")
        raise UsageError(
            f"{self} has no checkpoint yet.\nWait for its first, or run `acmekit resume` on it.{self._restore_hint()}"
        )

    def _restore_hint(self) -> str:
        return (
            "\n`acmekit restore` brings back the run that was overwritten." if (self.path / PREVIOUS).exists() else ""
        )

    def has_snapshot(self, engine: str = "reverb") -> bool:
        """Whether this engine has saved its tables here."""
        return self.memory_snapshot.exists() if engine == "memory" else any(self.snapshots.rglob("DONE"))

    def read(self, name: str) -> dict[str, Any]:
        """One of the JSON files, or an empty dictionary while there is none."""
        return files.read_json(self.path / f"{name}.json")

    def write(self, name: str, content: dict[str, Any], durable: bool = True) -> None:
        """Replaces one of the JSON files. With `durable`, it is on the disk when this returns.

        config.json is private, as the arguments in it may be secrets.
        """
        path = self.path / f"{name}.json"
        path.parent.mkdir(exist_ok=True)
        files.write_json(path, content, durable=durable, private=name == "config")

    def remove(self, name: str) -> None:
        """Removes one of the JSON files, if it is there."""
        (self.path / f"{name}.json").unlink(missing_ok=True)

    def log(self, name: str) -> Path:
        """The path of a log file, which then exists. All but run.log are private, as users' code prints into them."""
        path = self.path / "logs" / f"{name}.log"
        path.parent.mkdir(exist_ok=True)
        if not path.exists():
            path.touch(0o666 if name == "run" else 0o600)
        return path

    @contextlib.contextmanager
    def lock(
        self, name: str = ".lock", patience: float = 0.0, on_wait: Callable[[], None] = lambda: None
    ) -> Iterator[None]:
        """Creates the directory and keeps others out. The kernel frees the lock of a process that dies."""
        deadline = time.monotonic() + patience
        with contextlib.ExitStack() as stack:
            try:
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(open(self.path / name, "a"))
                while not _try_lock(file):
                    if time.monotonic() >= deadline:
                        raise UsageError(f"another process is using {self}.\nStop it first, or use another --out.")
                    on_wait()
                    time.sleep(0.1)
            except OSError as error:
                raise UsageError(f"cannot write to {self}: {error.strerror}.\nUse another --out.") from None
            yield

    def wait_for_learner(self) -> None:
        """Waits for the learner of a launcher that was killed, which takes a few seconds to save and leave."""
        if (self.path / LEARNER_LOCK).exists():
            with self.lock(LEARNER_LOCK, patience=stopping.LEARNER_LOCK_SECONDS):
                pass


def run_that_owns(path: Path) -> RunDirectory | None:
    """The run to whose own files a path belongs, if any."""
    path = path.resolve()
    for entry in (path, *path.parents):
        directory = RunDirectory(entry.parent)
        if entry.name in (*OWN_ENTRIES, "checkpoints") and "builder" in directory.read("config"):
            return directory
    return None


def write_output(name: str | Path, content: bytes) -> Path:
    """Writes a file for the user, such as a report, never over one of a run's. Returns its absolute path."""
    path = Path(name).expanduser().absolute()
    if run := run_that_owns(path):
        raise UsageError(f"{path} is among the files of the run in {run}.\nChoose another path.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.atomic_write(path) as file:
            file.write(content)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}.\nChoose another path.") from None
    return path


def require_ending(name: str, flag: str, *endings: str) -> None:
    """Refuses an output's name without one of these endings, so that a slip overwrites no other kind of file."""
    if not name.lower().endswith(endings):
        raise UsageError(f"{flag} must name a file that ends in {' or '.join(endings)}, but it is {name!r}.")


def _try_lock(file: TextIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
