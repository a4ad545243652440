"""The client that holds its own tables."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import numpy as np
import numpy.typing as npt

from acmekit import trees
from acmekit.errors import RunError, UsageError
from acmekit.replay import signatures, tables
from acmekit.replay.client import BaseClient, unknown_table
from acmekit.replay.declarations import Table
from acmekit.replay.memory import snapshots
from acmekit.replay.memory.datasets import InTurns, OnDemand
from acmekit.replay.memory.images import NewRows, Rows
from acmekit.replay.memory.table import MemoryTable, SideTable
from acmekit.replay.protocols import Element
from acmekit.replay.samples import ReplaySample, SampleInfo, concatenate
from acmekit.replay.spec import TableInfo, TableSpec, side_tables
from acmekit.trees import Nest

_REVERB_ONLY = (
    "checkpoint",
    "insert",
    "sample",
    "server_address",
    "server_info",
    "structured_writer",
    "trajectory_writer",
    "writer",
)


class TableNeedsReverb(UsageError):
    """The refusal of a table that declares what only Reverb has."""


class MemoryClient(BaseClient):
    """Runs the declared tables in this process.

    With `snapshot`, it saves to that file and, unless `start_empty`, starts from it, or from `fallback` while it does
    not exist. With `compress`, it keeps the frames of images compressed.
    """

    is_local = True

    def __init__(
        self,
        declared: Sequence[Table],
        seed: int = 0,
        snapshot: Path | None = None,
        start_empty: bool = False,
        compress: bool = False,
        *,
        fallback: Path | None = None,
    ) -> None:
        super().__init__()
        specs = [tables.spec_of(table) for table in declared]
        require_memory_can_run(specs)
        self.datasets: list[OnDemand[ReplaySample]] = []
        self._tables = _make_tables(specs, seed, compress)
        self._unflatten: dict[str, Callable[[list[np.ndarray]], Nest]] = {}
        self._snapshot = snapshot
        self._lock = threading.RLock()
        for spec in specs:
            if spec.signature is not None:
                self._declare(spec.name, spec.signature)
        source = snapshot if snapshot and snapshot.exists() else fallback
        if source and not start_empty:
            snapshots.load(source, self._tables, self._declare)
        self._counting = contextlib.ExitStack()
        for table in declared:
            self._counting.enter_context(tables.counted_by(table, self._tables[table.name].info))

    def __getattr__(self, name: str) -> NoReturn:
        refuse_attribute(name)

    def _make_signature(self, spec: Nest) -> Nest:
        return tables.signature(spec)

    def _declare(self, table: str, signature: Nest) -> None:
        signature = signatures.with_own_types(signature)
        columns = signatures.columns(signature)
        require_numbers(table, columns)
        self._tables[table].allocate(columns)
        self._unflatten[table] = trees.unflattener(signature)
        super()._declare(table, signature)

    def tables(self) -> dict[str, TableInfo]:
        """Each table's settings and counts, by name."""
        with self._lock:
            return {name: table.info() for name, table in self._tables.items()}

    def _table(self, name: str) -> MemoryTable:
        if name not in self._tables:
            raise unknown_table(name, self._tables)
        return self._tables[name]

    def signature(self, table: str) -> Nest:
        """The table's signature; without one, that of the first item written; until then, None."""
        self._table(table)
        return self._signatures.get(table)

    def explain(self, table: str) -> str:
        """What a table holds and what its limiter allows, for a message about a wait."""
        return f"the memory engine, where {self._table(table).info()}"

    def _write(self, table: str, leaves: list[np.ndarray], priorities: np.ndarray) -> None:
        self.insert_checked(table, leaves, priorities)

    def insert_checked(self, table: str, rows: NewRows, priorities: np.ndarray) -> None:
        """Inserts items that are known to fit the table, as columns in the signature's order."""
        with self._lock:
            self._table(table).insert(rows, priorities)

    def update_priorities(self, table: str, keys: np.ndarray, priorities: npt.ArrayLike) -> None:
        """Gives sampled items new priorities. Items that have left the table are skipped."""
        keys, priorities = self._note_priorities(table, keys, priorities)
        with self._lock:
            self._table(table).update(keys, priorities)

    def mutate_priorities(
        self, table: str, updates: Mapping[int, float] | None = None, deletes: Iterable[int] | None = None
    ) -> None:
        """Deletes items and then sets priorities, both by key, as `reverb.Client`'s method does."""
        updates = updates or {}
        keys = np.fromiter(updates, np.uint64)
        priorities = self.checked_priorities(table, list(updates.values()), len(keys))
        with self._lock:
            self._table(table).delete(np.fromiter(() if deletes is None else deletes, np.uint64))
            self._table(table).update(keys, priorities)

    def reset(self, table: str) -> None:
        """Empties a table and restarts its limiter."""
        with self._lock:
            self._table(table).reset()

    def can_draw(self, table: str, count: int, min_size: int) -> bool:
        """Whether a table holds `min_size` items, and `count` are sure to be drawn with no further insert."""
        with self._lock:
            found = self._table(table)
            return found.size >= min_size and found.samples_allowed() >= count

    def can_wait_for_all(self, table: str, count: int) -> bool:
        """Whether fewer than `count` items may be drawn now, and leaving them holds up no insert and loses none."""
        with self._lock:
            found = self._table(table)
            if found.settings.max_times_sampled or found.samples_allowed() >= count:
                return False
            return found.settings.rate_limiter.can_insert(1, found.size, found.inserts, found.samples)

    def blocked_batches(self, table: str) -> int:
        """How many of the latest batches have items that the limiter has not let in."""
        return len(self._table(table).waiting)

    def item_bytes(self, table: str) -> int:
        """The size of one item's fields."""
        return self._table(table).settings.item_bytes

    def bytes_held(self, table: str) -> int:
        """The size of a table's items, as they are stored."""
        with self._lock:
            return self._table(table).bytes_held()

    def draw(self, table: str, count: int) -> list[ReplaySample]:
        """As many items as the limiter allows, up to `count`, in parts."""
        return [ReplaySample(info, self._unflatten[table](rows)) for info, rows in self.draw_columns(table, count)]

    def draw_columns(self, table: str, count: int, packed: bool = False) -> list[tuple[SampleInfo, Rows]]:
        """As `draw`, but each part has its columns in the signature's order or, if `packed`, as `Images.pack` has."""
        with self._lock:
            return list(self._table(table).sample(count, packed))

    def dataset(self, table: str, batch_size: int) -> OnDemand[ReplaySample]:
        """Endless samples of `batch_size` items each, which are drawn only when they are asked for."""
        self._table(table)
        held: list[ReplaySample] = []

        def missing() -> int:
            return batch_size - sum(len(part.info.key) for part in held)

        def attempt() -> ReplaySample | None:
            held.extend(self.draw(table, missing()))
            if missing() > 0:
                return None
            batch = concatenate(held)
            held.clear()
            return batch

        dataset = OnDemand(attempt, lambda: f"samples of {self.explain(table)}")
        with self._lock:
            self.datasets = [*(each for each in self.datasets if not each.has_ended), dataset]
        return dataset

    def prefetch(self, source: Iterable[Element]) -> OnDemand[Element]:
        """Turns any iterable over this client's datasets into one that can be asked whether it is ready."""
        return source if isinstance(source, OnDemand) else InTurns(source)

    def discard(self, table: str, count: int) -> None:
        """Draws items that nobody will read, so that a rate-limited table takes inserts again."""
        self.draw(table, count)

    def snapshot(self) -> None:
        """Saves the tables in the snapshot file that the client was given."""
        if self._snapshot is None:
            raise RunError("this client was given no snapshot file to save to.")
        self.save(self._snapshot)

    def save(self, path: Path) -> None:
        """Saves the tables in this file."""
        with self._lock:
            snapshots.save(path, self._tables, self._signatures)

    def close(self) -> None:
        """Ends the datasets."""
        self._counting.close()
        for dataset in self.datasets:
            dataset.close()


def _make_tables(specs: Sequence[TableSpec], seed: int, compress: bool) -> dict[str, MemoryTable]:
    """The tables by name, with the side tables last. Each one's sampling is seeded by its place in `specs`."""
    names = [spec.name for spec in specs]
    main_of = {side: name for name in names for side in side_tables(name, names)}
    made: dict[str, MemoryTable] = {}
    for index, spec in sorted(enumerate(specs), key=lambda pair: pair[1].name in main_of):
        random = np.random.default_rng([seed, index])
        main = made.get(main_of.get(spec.name, ""))
        made[spec.name] = SideTable(spec, random, main) if main else MemoryTable(spec, random, compress)
    return made


def why_reverb_is_needed(specs: Sequence[TableSpec]) -> str | None:
    """What these tables declare that only Reverb has, in words, or None if the memory engine can run them."""
    for spec in specs:
        if spec.has_extensions:
            return f"table {spec.name!r} has extensions"
        if not _are_numbers(spec.info().signature or {}):
            return f"table {spec.name!r} holds something other than numbers"
    return None


def require_memory_can_run(specs: Sequence[TableSpec]) -> None:
    """Refuses tables that declare what only Reverb has."""
    if reason := why_reverb_is_needed(specs):
        raise TableNeedsReverb(needs_reverb_message(reason))


def require_numbers(table: str, columns: dict[str, signatures.Column]) -> None:
    """Refuses fields that the memory engine cannot hold."""
    signatures.require_storable(columns)
    if not _are_numbers(columns):
        raise UsageError(needs_reverb_message(f"table {table!r} holds something other than numbers"))


def _are_numbers(columns: dict[str, signatures.Column]) -> bool:
    return all(dtype.kind in "biufc" for _, dtype in columns.values())


def refuse_attribute(name: str) -> NoReturn:
    """Raises the error for an attribute that a client of the memory engine lacks."""
    if name in _REVERB_ONLY:
        raise UsageError(needs_reverb_message(f"the client's {name} was asked for"))
    raise AttributeError(f"the memory engine's client has no attribute {name!r}")


def needs_reverb_message(reason: str) -> str:
    """The text of a refusal of something that only Reverb can do."""
    return (
        f"{reason}, which needs real Reverb and not the memory engine.\n"
        'Set needs_reverb = True on the builder, or give --replay reverb (engine="reverb" for a ReplayBuffer). '
        "Reverb runs on Python 3.11 and 3.10 on Linux x86-64."
    )
