"""The `nodes/` folder, through which the processes of a run on one file system know of each other."""

import contextlib
import dataclasses
import math
import os
import platform
import time
from collections.abc import Iterator, Sequence
from typing import Literal

from acmekit.errors import RunError, UsageError
from acmekit.replay.served.access import TOKEN_VARIABLE
from acmekit.runs.directory import RunDirectory
from acmekit.system import files
from acmekit.system.processes import ProcessIdentity
from acmekit.system.threads import PeriodicTask

SNAPSHOT_LOCK_SECONDS = 3.0
"""After this, a save goes without its replay snapshot, unless the holder of the lock is writing one."""
SILENT_SNAPSHOT_SECONDS = 10.0
"""A process that writes a snapshot shows that it is alive. After this long without a sign, nobody waits for it."""

_OWNER = "nodes/owner"
_ADDRESS = "nodes/address"
_TOKEN = "nodes/token"
_SAVING = "nodes/saving"
_SNAPSHOT_LOCK = "nodes/.snapshot.lock"
# Stored runs may also have nodes/launch.json and nodes/packing.json.
_NOT_NODES = ("owner", "launch", "address", "saving", "packing")
_MARK_SECONDS = 1.0


class SnapshotLockHeld(RunError):
    """No snapshot could be begun."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a node ended.

    Attributes:
        kind: `done` with its work; `stopped` on request; `refused` by a `UsageError`, or `needs_reverb` if that is
            for a table's declaration; `fatal` for another error of acmekit's, which a restart would meet again;
            `crash` for any other exception; `death` outside Python.
        error: The message, for all but the first two kinds.
        signal: The signal that stopped it, if one did.
    """

    kind: Literal["done", "stopped", "refused", "needs_reverb", "fatal", "crash", "death"]
    error: str | None = None
    signal: int | None = None


@dataclasses.dataclass(frozen=True)
class NodeRecord:
    """A node's process and, once it has ended, its outcome."""

    process: ProcessIdentity
    outcome: Outcome | None = None


@dataclasses.dataclass(frozen=True)
class Owner:
    """The process that launched a run."""

    process: ProcessIdentity
    host: str
    token: str | None = None
    """Nodes that were started with this token may begin."""
    helpers: Sequence[ProcessIdentity] = ()
    """Processes that the nodes should end if the owner is killed."""

    @property
    def is_on_this_host(self) -> bool:
        """Whether its process, and those of its nodes, can be looked for here."""
        return self.host == platform.node()


class NodeFiles:
    """Reads and writes the files in a run's `nodes/` folder."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self._saving_mark: dict[str, object] = {}
        self._marked_at = 0.0

    def owner(self) -> Owner | None:
        """The owner of the latest launch."""
        content = self._directory.read(_OWNER)
        if "pid" not in content:
            return None
        helpers = [ProcessIdentity(*helper) for helper in content.get("helpers", ())]
        return Owner(files.from_json(ProcessIdentity, content), content["host"], content.get("token"), helpers)

    def take_ownership(self, token: str | None = None, helpers: Sequence[ProcessIdentity] = ()) -> None:
        """Records this process as the owner. The arguments are the fields of `Owner`."""
        self._directory.remove(_SAVING)
        content = ProcessIdentity.of()._asdict() | {"host": platform.node(), "token": token, "helpers": helpers}
        self._directory.write(_OWNER, content, durable=False)

    def give_up_ownership(self) -> None:
        """Removes the owner's record, unless it has a token: a node that starts late needs that, to leave at once."""
        owner = self.owner()
        if owner and owner.token is None:
            self._directory.remove(_OWNER)

    def forget_nodes(self) -> None:
        """Removes what the nodes of an earlier launch wrote."""
        for path in self._directory.path.glob("nodes/*.json"):
            if path.stem != "owner":
                path.unlink()

    def names(self) -> list[str]:
        return sorted(path.stem for path in self._directory.path.glob("nodes/*.json") if path.stem not in _NOT_NODES)

    def read(self, name: str) -> NodeRecord | None:
        """A node's record, or None until it has started."""
        content = self._directory.read(f"nodes/{name}")
        if "pid" not in content:
            return None
        outcome = content.get("outcome", {})
        process = files.from_json(ProcessIdentity, content)
        return NodeRecord(process, files.from_json(Outcome, outcome) if "kind" in outcome else None)

    def write(self, name: str, record: NodeRecord) -> None:
        content = record.process._asdict()
        if record.outcome:
            content["outcome"] = dataclasses.asdict(record.outcome)
        self._directory.write(f"nodes/{name}", content, durable=False)

    def remove(self, name: str) -> None:
        self._directory.remove(f"nodes/{name}")

    def is_alive(self, name: str) -> bool:
        """Whether a node's process is running on this host."""
        record = self.read(name)
        return record is not None and record.process.find() is not None

    def addresses(self) -> list[str]:
        """Where replay last said that it listens, in the order in which to try them."""
        return self._directory.read(_ADDRESS).get("addresses", [])

    def write_addresses(self, addresses: Sequence[str]) -> None:
        self._directory.write(_ADDRESS, {"addresses": addresses})

    def replay_token(self) -> str | None:
        """The token of the run's `serve`, if that made its own and this user may read it."""
        with contextlib.suppress(OSError, ValueError):
            return (self._directory.path / _TOKEN).read_text().strip()
        return None

    @contextlib.contextmanager
    def sharing_token(self, token: str | None) -> Iterator[None]:
        """A block in which `replay_token` gives this, to this user alone."""
        path = self._directory.path / _TOKEN
        path.unlink(missing_ok=True)
        try:
            if token:
                with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                    if os.fstat(file.fileno()).st_mode & 0o077:
                        raise UsageError(
                            f"the file system of {self._directory} cannot keep replay's token from other users.\n"
                            f"Give every node the same one, as in: export {TOKEN_VARIABLE}=$(openssl rand -hex 16)"
                        )
                    file.write(token)
            yield
        finally:
            path.unlink(missing_ok=True)

    def is_saving_replay(self) -> bool:
        """Whether a snapshot is being written, which a stop must wait for. A frozen or killed writer does not count."""
        # By whether the mark changes, as the clocks of two hosts may differ.
        mark = self._directory.read(_SAVING)
        if mark != self._saving_mark:
            self._saving_mark, self._marked_at = mark, time.monotonic()
        return bool(mark) and time.monotonic() - self._marked_at < SILENT_SNAPSHOT_SECONDS

    @contextlib.contextmanager
    def saving_replay(self) -> Iterator[None]:
        """A block during which `is_saving_replay` is true, in every process.

        It waits for another process's snapshot, and raises `SnapshotLockHeld` if the lock's holder is writing none.
        """
        deadline = time.monotonic() + SNAPSHOT_LOCK_SECONDS

        def require_progress() -> None:
            nonlocal deadline
            if self.is_saving_replay():
                deadline = time.monotonic() + SNAPSHOT_LOCK_SECONDS
            elif time.monotonic() > deadline:
                raise SnapshotLockHeld(f"a process that is not saving holds {self._directory.path / _SNAPSHOT_LOCK}")

        def mark() -> None:
            with contextlib.suppress(OSError):  # The snapshot meets a full disk too, and reports it.
                self._directory.write(_SAVING, {"time": time.time()}, durable=False)

        # Of two snapshots at once, the first to end would delete the other's files.
        with self._directory.lock(_SNAPSHOT_LOCK, patience=math.inf, on_wait=require_progress):
            mark()
            try:
                with contextlib.closing(PeriodicTask("saving", _MARK_SECONDS, mark)):
                    yield
            finally:
                self._directory.remove(_SAVING)
