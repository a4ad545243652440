"""Replay without an agent."""

import bisect
import contextlib
import functools
import itertools
import operator
import os
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
import tree

from acmekit.errors import RunError, UsageError
from acmekit.replay import episodes, recipes, saved_buffers, signatures
from acmekit.replay.backend import has_reverb
from acmekit.replay.base import checked_priorities, connect
from acmekit.replay.memory.client import MemoryClient
from acmekit.replay.prefetch import Prefetcher
from acmekit.replay.samples import ReplaySample, concatenate
from acmekit.replay.server import Server
from acmekit.replay.tables import TableInfo, check_tables, describe, side_tables
from acmekit.trees import Nest
from acmekit.types import row

_POLL_SECONDS = 0.005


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
        tables: Sequence[Any] | None = None,
        address: str | None = None,
        name: str | None = None,
        engine: Literal["reverb", "memory"] | None = None,
        seed: int = 0,
        timeout: float = 30,
        listen_all: bool = False,
        _saved: Path | None = None,
    ) -> None:
        self.engine = engine or ("reverb" if address or has_reverb() else "memory")
        if self.engine not in ("reverb", "memory") or (address and self.engine == "memory"):
            raise UsageError(f"engine must be reverb or, without an address, memory, but it is {engine!r}.")
        self._min_size, self._timeout, self._random = min_size, timeout, np.random.default_rng(seed)
        self._held: dict[str, list[ReplaySample]] = {}
        spec = signatures.signature(spec) if spec is not None else None
        if variable_length and spec is not None:
            spec = _over_time(spec)
        if variable_length and tables:
            tables = [recipes.table_like(describe(each), _over_time(each.info.signature)) for each in tables]
        if not (address or tables):
            arguments = name or "priority_table", max_size, spec, min_size or 1
            is_uniform = priority_exponent is None
            tables = [
                recipes.uniform(*arguments) if is_uniform else recipes.prioritized(*arguments, priority_exponent or 0)
            ]
        with contextlib.ExitStack() as stack:
            self.client = self._connect(stack, address, tables or (), seed, listen_all, _saved)
            """The `replay.Client` beneath, or the memory engine's."""
            self.client.blocking = False
            self.name: str = name or (tables[0].name if tables else self._only_table())
            if spec is not None:
                self.client.expect_items(self.name, spec)
            self.client.signature(self.name)
            self._has_ratio = self.info().has_ratio
            stack.callback(self.client.push, 1.0)
            self._close = weakref.finalize(self, stack.pop_all().close)

    def _connect(
        self, stack: Any, address: str | None, tables: Sequence[Any], seed: int, listen_all: bool, saved: Path | None
    ) -> Any:
        if address:
            return stack.enter_context(contextlib.closing(connect(address, self._timeout)))
        check_tables([describe(table) for table in tables], self.engine)
        if self.engine == "memory":
            return stack.enter_context(contextlib.closing(MemoryClient(tables, seed, saved)))
        return stack.enter_context(Server(tables, fallback=saved, listen_all=listen_all)).client()

    def _only_table(self) -> str:
        names = self.client.tables()
        mains = sorted(set(names) - {side for name in names for side in side_tables(name, names)})
        if len(mains) > 1:
            raise UsageError(f"the server has the tables {', '.join(mains)}.\nChoose one with name=.")
        return mains[0]

    @property
    def address(self) -> str:
        """Where other processes connect, with `ReplayBuffer(address=...)`. A pickled buffer does so too."""
        return self.client.server_address

    def __reduce__(self) -> tuple[Any, ...]:
        options: Any = {
            "address": self.address,
            "name": self.name,
            "min_size": self._min_size,
            "timeout": self._timeout,
        }
        return functools.partial(ReplayBuffer, **options), ()

    def _require_open(self) -> None:
        if hasattr(self, "_close") and not self._close.alive:
            raise UsageError("this buffer is closed.")

    def info(self, table: str | None = None) -> TableInfo:
        """The table's settings and counts, once it has all that was added here and that its limiter lets in."""
        self._require_open()
        self.client.flush()
        while not self.client.push(_POLL_SECONDS) and self.client.tables()[self.name].can_insert():
            pass
        self.client.signature(table or self.name)
        return self.client.tables()[table or self.name]

    def __len__(self) -> int:
        return self.info().size

    def add(self, item: Nest, priority: float | None = None) -> None:
        """Without a priority, the item gets the highest that `update_priorities` has given, at first 1."""
        self.add_batch(tree.map_structure(lambda leaf: leaf[None], signatures.as_arrays(item)), priority)

    def add_batch(self, items: Nest, priorities: Any = None) -> None:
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

    def _add_as_allowed(self, items: Nest, priorities: Any) -> None:
        """Items that the limiter refused would wait unseen, and be lost on saving, so none is sent before its turn."""
        (total,), added = max(leaf.shape[:1] for leaf in tree.flatten(items)) or (1,), 0
        priorities = None if priorities is None else checked_priorities(self.name, priorities, total)
        deadline = time.monotonic() + (0 if self.client.is_local else self._timeout)
        while added < total:
            info = self.info()
            count = bisect.bisect(range(1, total - added + 1), False, key=lambda n: not info.can_insert(n))
            if count:
                rows = slice(added, added := added + count)
                part = items if count == total else jax.tree.map(operator.itemgetter(rows), items)
                self.client.add_batch(self.name, part, None if priorities is None else priorities[rows])
            elif time.monotonic() >= deadline:
                raise RunError(
                    f"only the first {added:,} of {total:,} items were added to {self.client.explain(self.name)}.\n"
                    "Sample from it, then add the rest."
                )
            else:
                time.sleep(_POLL_SECONDS)

    def trajectory_writer(self, length: int | None = None, period: int | None = None) -> episodes.TrajectoryWriter:
        """Takes steps, and adds a chunk of `length` every `period` of them. With no length it adds whole episodes."""
        return episodes.TrajectoryWriter(self.add, length, period)

    def _draw(self, count: int, table: str, at_least: int) -> list[ReplaySample] | None:
        """All the items or None. Any that another process left it short of a batch with are kept for the next call."""
        if count < 1:
            raise UsageError(f"batch_size must be at least 1, but it is {count}.")
        info, held = self.info(table), self._held.setdefault(table, [])
        missing = count - sum(len(part.info.key) for part in held)
        if missing > 0 and (info.size + count - missing < at_least or info.samples_allowed < missing):
            return None
        while missing > 0 and (parts := self.client.draw(table, 1 if self._varies(table) else missing)):
            held += parts
            missing -= sum(len(part.info.key) for part in parts)
        return None if missing > 0 else self._held.pop(table)

    def _varies(self, table: str) -> bool:
        if (signature := self.client.signature(table)) is None:
            raise UsageError(f"table {table!r} has no signature, so its items cannot be read.\nGive the buffer a spec.")
        return any(None in tuple(leaf.shape) for leaf in tree.flatten(signature))

    def _require_stackable(self, batch_size: int, table: str) -> None:
        if batch_size > 1 and self.client.signature(table) is not None and self._varies(table):
            raise UsageError("episodes of different lengths do not stack.\nUse sample_windows, or a batch_size of 1.")

    def sample(self, batch_size: int, table: str | None = None) -> ReplaySample | None:
        """A batch, or None while there are too few items or the limiter says so. `table` names a side table."""
        self._require_stackable(batch_size, table or self.name)
        parts = self._draw(batch_size, table or self.name, self._min_size or batch_size)
        return concatenate(parts) if parts else None

    def sample_windows(self, batch_size: int, length: int) -> ReplaySample | None:
        """Draws episodes, and cuts one window at a random place from each. Its `data` is a `Windows`."""
        if (parts := self._draw(batch_size, self.name, self._min_size or 1)) is None:
            return None
        cuts = []
        for part in parts:
            for index in range(len(part.info.key)):
                episode = row(part.data, index)
                start = self._random.integers(max(0, episodes.num_steps(episode) - length) + 1, size=1)
                cuts.append(episodes.cut(episode, start, length))
        info = jax.tree.map(lambda *leaves: np.concatenate(leaves), *(part.info for part in parts))
        return ReplaySample(info, jax.tree.map(lambda *leaves: np.concatenate(leaves), *cuts))

    def drain(self, batch_size: int = 1) -> Iterator[ReplaySample]:
        """One deterministic pass, which empties a `recipes.queue` or `recipes.evaluation` table in order."""
        if (info := self.info()).sampler != "Fifo" or info.max_times_sampled != 1:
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
        return (episodes.windows(row(each.data, 0), length, period) for each in self.drain())

    def iterate(
        self, batch_size: int, *, transform: Callable[[Any], Any] | None = None, readers: int = 1, prefetch: int = 2
    ) -> Iterator[Any]:
        """Endless batches. On Reverb, each reader transforms its own and keeps `prefetch` of them ready."""
        if min(batch_size, readers, prefetch) < 1:
            raise UsageError("batch_size, readers and prefetch must each be at least 1.")
        self._require_stackable(batch_size, self.name)
        self.info()
        if self.client.is_local:
            return map(transform or _same, self.client.dataset(self.name, batch_size))
        datasets = [self.client.dataset(self.name, batch_size) for _ in range(readers)]
        explain = functools.partial(self.client.explain, self.name)
        ahead = [Prefetcher(map(transform or _same, dataset), explain, prefetch) for dataset in datasets]
        self.client.datasets += ahead
        return self._in_turn(ahead, datasets)

    def _in_turn(self, ahead: list[Prefetcher], datasets: list[Prefetcher]) -> Iterator[Any]:
        try:
            yield from map(next, itertools.cycle(ahead))
        finally:
            for each in ahead + datasets:
                each.close()

    def update_priorities(self, keys: np.ndarray, priorities: Any) -> None:
        """`keys` are a sample's `info.key`. Items that have left the table are skipped."""
        if (dtype := getattr(keys, "dtype", np.uint64)) not in (np.uint64, np.int64):
            raise UsageError(f"the keys are {dtype}, so they were cut short.\nKeep info.key in NumPy, out of JAX.")
        self.client.update_priorities(self.name, keys, priorities)

    def clear(self) -> None:
        """Empties the table and its side tables, and restarts the limiter."""
        self.info()
        self._held.clear()
        for name in (self.name, *side_tables(self.name, self.client.tables())):
            self.client.reset(name)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes every table, with its settings, into a directory. It replaces only an earlier saved buffer."""
        self.info()
        note = {"name": self.name, "min_size": self._min_size, "max_priorities": self.client.max_priorities}
        saved_buffers.save(self.client, Path(path), note)

    @classmethod
    def load(cls, path: str | os.PathLike[str], **options: Any) -> "ReplayBuffer":
        """A new buffer with what `save` wrote, on the engine that wrote it."""
        arguments = saved_buffers.arguments(Path(path))
        for name in options.keys() - {"min_size", "seed", "timeout", "listen_all"}:
            if options[name] != arguments.get(name):
                raise UsageError(f"a saved buffer keeps its {name}.\nLeave it out; to change it, fill a new buffer.")
        highest = arguments.pop("max_priorities")
        buffer = cls(**arguments | options)
        buffer.client.max_priorities.update(highest)
        return buffer

    def close(self) -> None:
        self._close()

    def __enter__(self) -> "ReplayBuffer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _over_time(step: Nest) -> Nest:
    if step is None:
        raise UsageError("variable_length needs the spec of one step.\nGive it to the table's recipe.")
    return signatures.signature(
        tree.map_structure(lambda leaf: signatures.FieldSpec((None, *leaf.shape), leaf.dtype), step)
    )


def _same(sample: Any) -> Any:
    return sample
