"""What a table declares and holds, and the checks made on it before training."""

import dataclasses
import logging
import math
import re
from collections.abc import Container, Sequence
from typing import Any

import psutil

from acmekit.errors import UsageError
from acmekit.replay.signatures import Column, columns

_log = logging.getLogger(__name__)

# Reverb's bookkeeping, fitted to the server's growth over 40,000 five-field items in chunks of 1, 4 and 16 rows.
_BYTES_PER_ITEM, _BYTES_PER_FIELD, _BYTES_PER_CHUNK = 400, 210, 850
# Longer chunks save that memory, but a chunk is unpacked whole for each item that is sampled from it.
_CHUNK_BYTES, _CHUNK_ROWS = 2048, 4
_MEMORY_BYTES_PER_ITEM = 56
_UNLIMITED = 1e300


@dataclasses.dataclass(frozen=True)
class TableInfo:
    """A table's settings, which decide equality, and its counts at one moment."""

    name: str
    sampler: str
    remover: str
    max_size: int
    max_times_sampled: int
    samples_per_insert: float
    min_size: int
    min_diff: float
    max_diff: float
    signature: dict[str, Column] | None
    size: int = dataclasses.field(default=0, compare=False)
    inserts: int = dataclasses.field(default=0, compare=False)
    samples: int = dataclasses.field(default=0, compare=False)
    inserts_waited: float = dataclasses.field(default=0.0, compare=False)
    """Seconds for which Reverb has held inserts back, waiting for samples."""
    samples_waited: float = dataclasses.field(default=0.0, compare=False)

    @property
    def has_ratio(self) -> bool:
        return self.max_diff < _UNLIMITED or self.min_diff > -_UNLIMITED

    @property
    def uses_priorities(self) -> bool:
        return any(name not in ("Uniform", "Fifo", "Lifo", "Prioritized(0)") for name in (self.sampler, self.remover))

    @property
    def limiter(self) -> str:
        if not self.has_ratio:
            return f"MinSize({self.min_size})"
        return (
            f"SampleToInsertRatio(samples_per_insert={self.samples_per_insert:g}, "
            f"min_size_to_sample={self.min_size}, error_buffer=({self.min_diff:g}, {self.max_diff:g}))"
        )

    @property
    def diff(self) -> float:
        """The quantity that the limiter keeps between `min_diff` and `max_diff`."""
        return self.inserts * self.samples_per_insert - self.samples

    def can_sample(self) -> bool:
        return self.size >= self.min_size and self.diff - 1 >= self.min_diff

    @property
    def samples_allowed(self) -> int:
        """How many items are sure to be drawn with no further insert."""
        allowed = min(self.diff - self.min_diff, 2**62) if self.size >= self.min_size else 0
        return int(max(0, min(allowed, self.size - self.min_size + 1) if self.max_times_sampled else allowed))

    def can_insert(self, count: int = 1) -> bool:
        diff = (self.inserts + count) * self.samples_per_insert - self.samples
        return self.size + count <= self.min_size or diff <= self.max_diff

    @property
    def item_bytes(self) -> int:
        return sum(map(_row_bytes, (self.signature or {}).values()))

    @property
    def bytes_when_full(self) -> int:
        """An estimate with Reverb's overhead and without its compression."""
        fields = sum(_BYTES_PER_FIELD + _BYTES_PER_CHUNK // chunk_rows(c) for c in (self.signature or {}).values())
        return self.max_size * (self.item_bytes + _BYTES_PER_ITEM + fields)

    def bytes_in(self, engine: str) -> int:
        return (
            self.max_size * (self.item_bytes + _MEMORY_BYTES_PER_ITEM) if engine == "memory" else self.bytes_when_full
        )

    def counts(self) -> dict[str, int]:
        return {"inserts": self.inserts, "samples": self.samples, "size": self.size}

    def __str__(self) -> str:
        return (
            f"table {self.name!r} holds {self.size:,} of {self.max_size:,} items after {self.inserts:,} inserts and "
            f"{self.samples:,} samples; {self.limiter} {'allows' if self.can_insert() else 'blocks'} inserts and "
            f"{'allows' if self.can_sample() else 'blocks'} samples"
        )


def _row_bytes(column: Column) -> int:
    shape, dtype = column
    return math.prod(size or 1 for size in shape) * dtype.itemsize


def chunk_rows(column: Column) -> int:
    """How many items share one chunk of this field. Rows of a size that varies cannot share one."""
    return (
        1
        if None in column[0] or column[1].hasobject
        else max(1, min(_CHUNK_ROWS, _CHUNK_BYTES // max(1, _row_bytes(column))))
    )


def describe(table: Any) -> TableInfo:
    """Reads a `Table`. On Reverb 0.7 this is unsafe while other threads run, so ask a `Client` during a run."""
    if isinstance(described := getattr(table, "described", None), TableInfo):
        return described
    info = table.info
    return from_reverb(info, None if info.signature is None else columns(info.signature))


def from_reverb(info: Any, signature: dict[str, Column] | None) -> TableInfo:
    limiter = info.rate_limiter_info
    return TableInfo(
        name=info.name,
        sampler=_selector(info.sampler_options),
        remover=_selector(info.remover_options),
        max_size=info.max_size,
        max_times_sampled=max(0, info.max_times_sampled),
        samples_per_insert=limiter.samples_per_insert,
        min_size=limiter.min_size_to_sample,
        min_diff=limiter.min_diff,
        max_diff=limiter.max_diff,
        signature=signature,
        size=info.current_size,
        inserts=limiter.insert_stats.completed,
        samples=limiter.sample_stats.completed,
        inserts_waited=info.table_worker_time.waiting_for_sampling_ms / 1000,
        samples_waited=info.table_worker_time.waiting_for_inserts_ms / 1000,
    )


def _selector(options: Any) -> str:
    kind = options.WhichOneof("distribution")
    if kind == "prioritized":
        return f"Prioritized({options.prioritized.priority_exponent:.15g})"
    if kind == "heap":
        return "MinHeap" if options.heap.min_heap else "MaxHeap"
    return str(kind).capitalize()


def parse_selector(description: str) -> tuple[str, list[float]]:
    """The class name and the arguments in a `TableInfo`'s sampler or remover."""
    name, *arguments = re.findall(r"[^()]+", description)
    return name, list(map(float, arguments))


def has_extensions(table: Any) -> bool:
    """A table's `info` does not say, but its `repr` does."""
    return "extensions=[" in repr(table).replace("extensions=[]", "")


def side_tables(name: str, names: Container[str]) -> list[str]:
    """The heaps that hold the same items as this table, under the same keys."""
    return [side for side in (f"{name}/max_heap", f"{name}/min_heap") if side in names]


def check_tables(tables: Sequence[TableInfo], engine: str = "reverb") -> None:
    """Refuses tables that could never be sampled, and warns of those that would not fit in memory."""
    names = [table.name for table in tables]
    if not names or len(set(names)) < len(names):
        raise UsageError(f"make_replay_tables must return one or more tables with distinct names, not {names}.")
    for table in tables:
        if table.min_size > table.max_size:
            raise UsageError(
                f"table {table.name!r} may be sampled from {table.min_size:,} items on but holds at most "
                f"{table.max_size:,}, so learning could never start.\nRaise its max_size or lower its minimum size."
            )
        if 0 < table.max_times_sampled < table.samples_per_insert:
            _log.warning(
                f"table {table.name!r} asks for {table.samples_per_insert:g} samples per insert but drops an item "
                f"after {table.max_times_sampled}, which will be the real ratio"
            )
    needed, memory = sum(table.bytes_in(engine) for table in tables), psutil.virtual_memory().available
    if needed > memory:
        _log.warning(
            f"when full, replay needs up to {needed / 2**30:,.1f} GiB, but {memory / 2**30:,.1f} GiB of memory is "
            "free. Lower --max-replay-size, unless the run is too short to fill it or the observations compress well."
        )


def differences(actual: TableInfo, declared: TableInfo) -> str:
    return "; ".join(
        f"{field.name} is {getattr(actual, field.name)}, not {getattr(declared, field.name)}"
        for field in dataclasses.fields(declared)
        if field.compare and getattr(actual, field.name) != getattr(declared, field.name)
    )
