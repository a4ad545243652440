"""Replay without an agent."""

import contextlib
import dataclasses
import functools
import itertools
import operator
import os
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import numpy.typing as npt
import tree

from acmekit.errors import RunError, UsageError
from acmekit.replay import recipes, signatures
from acmekit.replay.buffer import episodes, saving
from acmekit.replay.declarations import Table
from acmekit.replay.engine import EngineName, default_engine, open_engine
from acmekit.replay.prefetch import Prefetcher
from acmekit.replay.protocols import Dataset, ReplayClient
from acmekit.replay.reverb.server import connect
from acmekit.replay.samples import ReplaySample, concatenate
from acmekit.replay.spec import TableInfo, check_tables, side_tables
from acmekit.replay.tables import describe, make_table, signature, spec_of
from acmekit.trees import Nest
from acmekit.types import row

_POLL_SECONDS = 0.005
_CHANGEABLE_ON_LOADING = ("min_size", "seed", "timeout", "listen_all")


class ReplayBuffer:
    """One table, in this process or on the server at `address`.

    `spec` is a nest of specs or an example item. The table is uniform, or prioritised when `priority_exponent` is
    given; for any other, pass `tables`, with the main one first. `sample` needs `min_size` items, by default one
    batch. With `variable_length`, `spec` describes one step, and an item is an episode of any length.
    """

    def __init__(
        self,
        spec: Nest = None,
        max_size: int = 100_000,
        *,
        priority_exponent: float | None = None,
        min_size: int | None = None,
        variable_length: bool = False,
        tables: Sequence[Table] | None = None,
        address: str | None = None,
        name: str | None = None,
        engine: EngineName | None = None,
        seed: int = 0,
        timeout: float = 30,
        listen_all: bool = False,
        _saved: Path | None = None,
    ) -> None:
        self.engine = engine or ("reverb" if address else default_engine())
        if self.engine not in ("reverb", "memory") or (address and self.engine == "memory"):
            raise UsageError(f"engine must be reverb or, without an address, memory, but it is {engine!r}.")
        self._min_size = min_size
        self._timeout = timeout
        self._random = np.random.default_rng(seed)
        self._partial_batches: dict[str, list[ReplaySample]] = {}
        self._readers: list[Prefetcher[object]] = []

        if spec is not None:
            spec = _over_time(signature(spec)) if variable_length else signature(spec)
        if tables and variable_length:
            tables = [_table_over_time(table) for table in tables]
        elif not tables and not address:
            tables = [_default_table(name or "priority_table", max_size, spec, min_size or 1, priority_exponent)]

        with contextlib.ExitStack() as stack:
            stack.callback(_end_readers, self._readers)
            self.client: ReplayClient
            """The `replay.Client` beneath, or the memory engine's."""
            if address:
                self.client = stack.enter_context(contextlib.closing(connect(address, timeout)))
            else:
                check_tables([describe(table) for table in tables or ()], self.engine)
                opened = open_engine(self.engine, tables or (), seed=seed, fallback=_saved, listen_all=listen_all)
                self.client = stack.enter_context(opened)
            self.client.blocking = False
            self.name: str = name or (tables[0].name if tables else self._only_table())
            if spec is not None:
                self.client.expect_items(self.name, spec)
            self.client.signature(self.name)  # Refuses a name that no table has.
            self._has_ratio = self.client.tables()[self.name].has_ratio
            stack.callback(self.client.push, 1.0)
            self._close = weakref.finalize(self, stack.pop_all().close)

    def _only_table(self) -> str:
        names = self.client.tables()
        sides = {side for name in names for side in side_tables(name, names)}
        mains = sorted(set(names) - sides)
        if len(mains) > 1:
            raise UsageError(f"the server has the tables {', '.join(mains)}.\nChoose one with name=.")
        return mains[0]

    @property
    def address(self) -> str:
        """Where other processes connect, with `ReplayBuffer(address=...)`. A pickled buffer does so too."""
        return self.client.server_address

    def __reduce__(self) -> tuple[Callable[[], "ReplayBuffer"], tuple[()]]:
        reconnect = functools.partial(
            ReplayBuffer, address=self.address, name=self.name, min_size=self._min_size, timeout=self._timeout
        )
        return reconnect, ()

    def _require_open(self) -> None:
        if not self._close.alive:
            raise UsageError("this buffer is closed.")

    def info(self, table: str | None = None) -> TableInfo:
        """The table's settings and counts, once it has all that was added here and that its limiter lets in."""
        self._require_open()
        self.client.flush()
        while not self.client.push(_POLL_SECONDS) and self.client.tables()[self.name].can_insert():
            pass
        self.client.signature(table or self.name)  # Refuses a name that no table has.
        return self.client.tables()[table or self.name]

    def __len__(self) -> int:
        return self.info().size

    def add(self, item: Nest, priority: float | None = None) -> None:
        """Adds one item. Without a priority, it gets the highest that `update_priorities` has given, at first 1."""
        self.add_batch(tree.map_structure(lambda leaf: leaf[None], signatures.as_arrays(item)), priority)

    def add_batch(self, items: Nest, priorities: npt.ArrayLike | None = None) -> None:
        """Adds one item for each row. While a limiter blocks on Reverb, it waits for up to `timeout` seconds."""
        self._require_open()
        items = signatures.as_arrays(items, self.client.signature(self.name))
        if self._has_ratio:
            self._add_as_allowed(items, priorities)
            return
        self.client.blocking = True
        try:
            self.client.add_batch(self.name, items, priorities)
        finally:
            self.client.blocking = False

    def _add_as_allowed(self, items: Nest, priorities: npt.ArrayLike | None) -> None:
        """Items that the limiter refused would wait unseen, and be lost on saving, so none is sent before its turn."""
        total = max(len(leaf) if leaf.ndim else 1 for leaf in tree.flatten(items))
        checked = None if priorities is None else self.client.checked_priorities(self.name, priorities, total)
        # Nobody else can sample from local tables, so waiting would not help.
        deadline = time.monotonic() + (0 if self.client.is_local else self._timeout)
        added = 0
        while added < total:
            info = self.info()
            if count := info.rate_limiter.inserts_allowed(total - added, info.size, info.inserts, info.samples):
                rows = slice(added, added + count)
                part = items if count == total else jax.tree.map(operator.itemgetter(rows), items)
                self.client.add_batch(self.name, part, None if checked is None else checked[rows])
                added += count
            elif time.monotonic() >= deadline:
                raise RunError(
                    f"only the first {added:,} of {total:,} items were added to {self.client.explain(self.name)}.\n"
                    "Sample from it, then add the rest."
                )
            else:
                time.sleep(_POLL_SECONDS)

    def trajectory_writer(self, length: int | None = None, period: int | None = None) -> episodes.TrajectoryWriter:
        """A writer that takes steps, and adds a chunk of `length` every `period` of them, or else whole episodes."""
        return episodes.TrajectoryWriter(self.add, length, period)

    def _draw(self, count: int, table: str, at_least: int) -> list[ReplaySample] | None:
        """All `count` items, or None. If another process leaves it short, those drawn are kept for the next call."""
        if count < 1:
            raise UsageError(f"batch_size must be at least 1, but it is {count}.")
        info = self.info(table)
        parts = self._partial_batches.setdefault(table, [])
        held = _count_items(parts)
        if held < count and (info.size + held < at_least or info.samples_allowed < count - held):
            return None
        while held < count:
            new_parts = self.client.draw(table, 1 if self._varies(table) else count - held)
            if not new_parts:
                return None
            parts += new_parts
            held += _count_items(new_parts)
        return self._partial_batches.pop(table)

    def _varies(self, table: str) -> bool:
        declared = self.client.signature(table)
        if declared is None:
            raise UsageError(f"table {table!r} has no signature, so its items cannot be read.\nGive the buffer a spec.")
        return any(None in tuple(leaf.shape) for leaf in tree.flatten(declared))

    def _require_stackable(self, batch_size: int, table: str) -> None:
        if batch_size > 1 and self.client.signature(table) is not None and self._varies(table):
            raise UsageError("episodes of different lengths do not stack.\nUse sample_windows, or a batch_size of 1.")

    def sample(self, batch_size: int, table: str | None = None) -> ReplaySample | None:
        """A batch, or None while there are too few items or the limiter says so. `table` names a side table."""
        self._require_stackable(batch_size, table or self.name)
        parts = self._draw(batch_size, table or self.name, self._min_size or batch_size)
        return concatenate(parts) if parts else None

    def sample_windows(self, batch_size: int, length: int) -> ReplaySample | None:
        """Draws episodes, and cuts one window at a random place from each. The sample's `data` is a `Windows`."""
        parts = self._draw(batch_size, self.name, self._min_size or 1)
        if parts is None:
            return None
        cuts = []
        for part in parts:
            for index in range(len(part.info.key)):
                episode = row(part.data, index)
                last_start = max(0, episodes.num_steps(episode) - length)
                cuts.append(episodes.cut(episode, self._random.integers(last_start + 1, size=1), length))
        return ReplaySample(_joined([part.info for part in parts]), _joined(cuts))

    def drain(self, batch_size: int = 1) -> Iterator[ReplaySample]:
        """One deterministic pass, which empties a `recipes.queue` or `recipes.evaluation` table in order."""
        info = self.info()
        if info.sampler != "Fifo" or info.max_times_sampled != 1:
            raise UsageError(
                f"table {self.name!r} is not read once in order.\nUse recipes.evaluation or recipes.queue."
            )
        self._require_stackable(batch_size, self.name)

        def take() -> ReplaySample | None:
            parts = self._draw(max(1, min(batch_size, len(self))), self.name, 1)
            return concatenate(parts) if parts else None

        return iter(take, None)

    def drain_windows(self, length: int, period: int | None = None) -> Iterator[episodes.Windows]:
        """`drain`, with each episode cut into windows from its start to its end."""
        return (episodes.windows(row(sample.data, 0), length, period) for sample in self.drain())

    def iterate(
        self,
        batch_size: int,
        *,
        transform: Callable[[ReplaySample], Any] | None = None,
        readers: int = 1,
        prefetch: int = 2,
    ) -> Iterator[Any]:
        """Endless batches. On Reverb, each reader transforms its own and keeps `prefetch` of them ready."""
        if min(batch_size, readers, prefetch) < 1:
            raise UsageError("batch_size, readers and prefetch must each be at least 1.")
        self._require_stackable(batch_size, self.name)
        self.info()
        transform = transform or _unchanged
        if self.client.is_local:
            return map(transform, self.client.dataset(self.name, batch_size))
        datasets = [self.client.dataset(self.name, batch_size) for _ in range(readers)]
        explain = functools.partial(self.client.explain, self.name)
        transformed = [Prefetcher(map(transform, dataset), explain, prefetch) for dataset in datasets]
        self._readers += transformed
        return self._in_turn(transformed, datasets)

    def _in_turn(self, readers: Sequence[Dataset[object]], sources: Sequence[Dataset[object]]) -> Iterator[object]:
        # A method, so that the iterator keeps the buffer alive.
        try:
            yield from map(next, itertools.cycle(readers))
        finally:
            for dataset in (*readers, *sources):
                dataset.close()

    def update_priorities(self, keys: np.ndarray, priorities: npt.ArrayLike) -> None:
        """Gives items new priorities. `keys` are a sample's `info.key`; items that have left the table are skipped."""
        dtype = getattr(keys, "dtype", np.uint64)
        if dtype not in (np.uint64, np.int64):
            raise UsageError(f"the keys are {dtype}, so they were cut short.\nKeep info.key in NumPy, out of JAX.")
        self.client.update_priorities(self.name, keys, priorities)

    def clear(self) -> None:
        """Empties the table and its side tables, and restarts the limiter."""
        self.info()
        self._partial_batches.clear()
        for name in (self.name, *side_tables(self.name, self.client.tables())):
            self.client.reset(name)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes every table, with its settings, into a directory. It replaces only an earlier saved buffer."""
        self.info()
        saving.save(self.client, Path(path), saving.BufferNote(self.name, self._min_size, self.client.max_priorities))

    @classmethod
    def load(cls, path: str | os.PathLike[str], **options: Any) -> "ReplayBuffer":
        """A new buffer with what `save` wrote, on the engine that wrote it."""
        saved = saving.read(Path(path))
        arguments: dict[str, Any] = {
            "name": saved.note.name,
            "min_size": saved.note.min_size,
            "engine": saved.engine,
            "tables": saved.tables,
            "_saved": saved.snapshot,
        }
        for name, value in options.items():
            if name not in _CHANGEABLE_ON_LOADING and value != arguments.get(name):
                raise UsageError(f"a saved buffer keeps its {name}.\nLeave it out; to change it, fill a new buffer.")
        buffer = cls(**arguments | options)
        buffer.client.max_priorities.update(saved.note.max_priorities)
        return buffer

    def close(self) -> None:
        """Ends the buffer's readers, and its server if it started one."""
        self._close()

    def __enter__(self) -> "ReplayBuffer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _default_table(name: str, max_size: int, spec: Nest, min_size: int, priority_exponent: float | None) -> Table:
    if priority_exponent is None:
        return recipes.uniform(name, max_size, spec, min_size)
    return recipes.prioritized(name, max_size, spec, min_size, priority_exponent)


def _over_time(step: Nest) -> Nest:
    """The signature of an episode of any length, from that of one step."""
    if step is None:
        raise UsageError("variable_length needs the spec of one step.\nGive it to the table's recipe.")
    return signature(tree.map_structure(lambda leaf: signatures.FieldSpec((None, *leaf.shape), leaf.dtype), step))


def _table_over_time(table: Table) -> Table:
    spec = spec_of(table)
    return make_table(dataclasses.replace(spec, signature=_over_time(spec.signature)))


def _count_items(parts: list[ReplaySample]) -> int:
    return sum(len(part.info.key) for part in parts)


def _joined(batches: list[Nest]) -> Nest:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *batches)


def _unchanged(sample: ReplaySample) -> ReplaySample:
    return sample


def _end_readers(readers: list[Prefetcher[object]]) -> None:
    for reader in readers:
        reader.close()
        reader.join()
