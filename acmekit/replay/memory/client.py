"""The client that holds its own tables."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from acmekit import trees
from acmekit.errors import RunError, UsageError
from acmekit.replay import signatures, tables
from acmekit.replay.base import BaseClient, checked_priorities
from acmekit.replay.memory import snapshots
from acmekit.replay.memory.datasets import InTurns, OnDemand
from acmekit.replay.memory.table import MemoryTable, SideTable
from acmekit.replay.samples import ReplaySample, concatenate
from acmekit.trees import Nest

_REVERB_ONLY = ("server_address", "server_info", "trajectory_writer", "structured_writer", "writer", "insert", "sample")


class MemoryClient(BaseClient):
    """Runs the declared tables in this process. With `snapshot`, it starts from that file, if any, and saves there."""

    is_local = True

    def __init__(self, declared: Sequence[Any], seed: int = 0, snapshot: Path | None = None) -> None:
        super().__init__()
        self._tables: dict[str, MemoryTable] = {}
        self._unflatten: dict[str, Callable[[list[np.ndarray]], Nest]] = {}
        self._path, self._lock = snapshot, threading.RLock()
        require_no_extensions(declared)
        names = [table.name for table in declared]
        mains = {side: name for name in names for side in tables.side_tables(name, names)}
        for index, table in sorted(enumerate(declared), key=lambda pair: pair[1].name in mains):
            arguments = tables.describe(table), np.random.default_rng([seed, index])
            main = self._tables.get(mains.get(table.name, ""))
            self._tables[table.name] = SideTable(*arguments, main) if main else MemoryTable(*arguments)
        for table in declared:
            if (signature := table.info.signature) is not None:
                self._declare(table.name, signatures.with_own_types(signature))
        if snapshot and snapshot.exists():
            snapshots.load(snapshot, self._tables, self._declare)

    def __getattr__(self, name: str) -> Any:
        if name in _REVERB_ONLY:
            raise needs_reverb(f"the client's {name} was asked for")
        raise AttributeError(f"the memory engine's client has no attribute {name!r}")

    def _declare(self, table: str, signature: Nest) -> None:
        columns = signatures.columns(signature)
        if any(dtype.kind not in "biufc" for _, dtype in columns.values()):
            raise needs_reverb(f"table {table!r} holds something other than numbers")
        self._tables[table].allocate(columns)
        self._unflatten[table] = trees.unflattener(signature)
        super()._declare(table, signature)

    def tables(self) -> dict[str, tables.TableInfo]:
        return {name: table.info() for name, table in self._tables.items()}

    def _table(self, name: str) -> MemoryTable:
        if name not in self._tables:
            raise self._unknown(name, self._tables)
        return self._tables[name]

    def signature(self, table: str) -> Nest:
        self._table(table)
        return self._signatures.get(table)

    def _write(self, table: str, leaves: list[np.ndarray], priorities: np.ndarray) -> None:
        with self._lock:
            self._table(table).insert(leaves, priorities)

    def update_priorities(self, table: str, keys: np.ndarray, priorities: Any) -> None:
        keys, priorities = self._noted(table, keys, priorities)
        with self._lock:
            self._table(table).update(keys, priorities)

    def mutate_priorities(self, table: str, updates: Mapping[int, float] | None = None, deletes: Any = None) -> None:
        """As `reverb.Client`'s."""
        keys, priorities = np.fromiter(updates or (), np.uint64), list((updates or {}).values())
        with self._lock:
            self._table(table).delete(np.fromiter(() if deletes is None else deletes, np.uint64))
            self._table(table).update(keys, checked_priorities(table, priorities))

    def reset(self, table: str) -> None:
        with self._lock:
            self._table(table).reset()

    def draw(self, table: str, count: int) -> list[ReplaySample]:
        with self._lock:
            parts = list(self._table(table).sample(count))
        return [ReplaySample(info, self._unflatten[table](rows)) for info, rows in parts]

    def dataset(self, table: str, batch_size: int) -> OnDemand:
        self._table(table)
        held: list[ReplaySample] = []

        def attempt() -> ReplaySample | None:
            held.extend(self.draw(table, batch_size - sum(len(part.info.key) for part in held)))
            if sum(len(part.info.key) for part in held) < batch_size:
                return None
            batch, held[:] = concatenate(held), []
            return batch

        self.datasets.append(OnDemand(attempt, lambda: f"samples of {self.explain(table)}"))
        return self.datasets[-1]

    def prefetch(self, source: Iterable[Any]) -> OnDemand:
        return source if isinstance(source, OnDemand) else InTurns(source)

    def discard(self, table: str, count: int) -> None:
        self.draw(table, count)

    def explain(self, table: str) -> str:
        return f"the memory engine, where {self._table(table).info()}"

    def snapshot(self) -> None:
        if self._path is None:
            raise RunError("this client was given no snapshot file to save to.")
        self.save(self._path)

    def save(self, path: Path) -> None:
        with self._lock:
            snapshots.save(path, self._tables, self._signatures)

    def close(self) -> None:
        for dataset in self.datasets:
            dataset.close()


def require_no_extensions(declared: Sequence[Any]) -> None:
    for table in filter(tables.has_extensions, declared):
        raise needs_reverb(f"table {table.name!r} has extensions")


def needs_reverb(reason: str) -> UsageError:
    return UsageError(
        f"{reason}, which needs real Reverb, but the replay engine is memory.\n"
        "Use --replay reverb, on Python 3.11 or 3.10 on Linux x86-64."
    )
