"""Tables in terms that belong to no engine: what one declares, what it holds, and the checks made before training."""

import dataclasses
import functools
import logging
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from acmekit.errors import UsageError
from acmekit.replay import footprint
from acmekit.replay.limiter import RateLimiter
from acmekit.replay.signatures import Column, columns
from acmekit.replay.sizing import Estimate, Storage, item_estimate
from acmekit.system import allowance
from acmekit.trees import Nest

_log = logging.getLogger(__name__)


class Selector(NamedTuple):
    """The rule by which a table picks an item to sample or to remove."""

    kind: str
    """The name of Reverb's class: Uniform, Prioritized, Fifo, Lifo, MinHeap or MaxHeap."""
    exponent: float | None = None
    """The power to which `Prioritized` raises the priorities."""

    @classmethod
    def parse(cls, text: str) -> "Selector":
        """Reads what `str` gives, which is how a `TableInfo` and a snapshot hold a selector."""
        kind, _, exponent = text.removesuffix(")").partition("(")
        return cls(kind, float(exponent) if exponent else None)

    @property
    def uses_priorities(self) -> bool:
        """Whether the items' priorities affect what it picks."""
        return self.kind in ("MinHeap", "MaxHeap") or bool(self.exponent)

    def make(self, selectors: object) -> Any:
        """The selector as a table takes it, from Reverb's `selectors` or their stand-in."""
        constructor = getattr(selectors, self.kind)
        return constructor() if self.exponent is None else constructor(self.exponent)

    def __str__(self) -> str:
        return self.kind if self.exponent is None else f"{self.kind}({self.exponent:.15g})"


@dataclasses.dataclass(frozen=True)
class TableInfo:
    """A table's settings, which decide equality, and its counts at one moment, all as plain values."""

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
    """Seconds for which a server has held inserts back, waiting for samples."""
    samples_waited: float = dataclasses.field(default=0.0, compare=False)
    """Seconds for which a server has held samples back, waiting for inserts."""

    @functools.cached_property
    def rate_limiter(self) -> RateLimiter:
        """The limiter's four settings as one value."""
        return RateLimiter(self.samples_per_insert, self.min_size, self.min_diff, self.max_diff)

    @property
    def has_ratio(self) -> bool:
        """Whether the limiter ties samples to inserts."""
        return self.rate_limiter.has_ratio

    @property
    def uses_priorities(self) -> bool:
        """Whether the sampler or the remover looks at priorities."""
        return Selector.parse(self.sampler).uses_priorities or Selector.parse(self.remover).uses_priorities

    @property
    def is_queue(self) -> bool:
        """Whether the limiter is a `Queue` or a `Stack`, which is how an agent that needs fresh items asks for them."""
        return self.samples_per_insert == 1 and self.min_size == 1 and self.min_diff == 0

    @property
    def limiter(self) -> str:
        """The limiter as it would be declared."""
        return str(self.rate_limiter)

    @property
    def diff(self) -> float:
        """The quantity that the limiter keeps between `min_diff` and `max_diff`."""
        return self.rate_limiter.diff(self.inserts, self.samples)

    def can_sample(self, count: int = 1) -> bool:
        """Whether the limiter would allow `count` samples now."""
        return self.rate_limiter.can_sample(self.size, self.inserts, self.samples + count - 1)

    @property
    def samples_allowed(self) -> int:
        """How many items are sure to be drawn with no further insert."""
        return self.rate_limiter.samples_allowed(self.size, self.inserts, self.samples, self.max_times_sampled > 0)

    def can_insert(self, count: int = 1) -> bool:
        """Whether `count` more items would be let in now."""
        return self.rate_limiter.can_insert(count, self.size, self.inserts, self.samples)

    @property
    def item_bytes(self) -> int:
        """The size of one item's fields."""
        return footprint.data_bytes((self.signature or {}).values())

    @property
    def bytes_when_full(self) -> int:
        """An estimate of the full table's memory, with Reverb's overhead and without its compression."""
        return self.bytes_in("reverb")

    def bytes_in(self, engine: str) -> int:
        """An estimate of the full table's memory in this engine."""
        return self.estimate(Storage(engine)).likely

    def estimate(self, storage: Storage) -> Estimate:
        """The full table's memory, with and without the repeats that its images are likely to have."""
        item = item_estimate(self.signature or {}, storage)
        return Estimate(self.max_size * item.likely, self.max_size * item.without_repeats)

    def counts(self) -> dict[str, int]:
        """The inserts, the samples and the size, by name."""
        return {"inserts": self.inserts, "samples": self.samples, "size": self.size}

    def __str__(self) -> str:
        return (
            f"table {self.name!r} holds {self.size:,} of {self.max_size:,} items after {self.inserts:,} inserts and "
            f"{self.samples:,} samples; {self.limiter} {'allows' if self.can_insert() else 'blocks'} inserts and "
            f"{'allows' if self.can_sample() else 'blocks'} samples"
        )


@dataclasses.dataclass(frozen=True)
class TableSpec:
    """All that a table declares. `tables.spec_of` reads it from a `Table`, and `tables.make_table` goes back."""

    name: str
    sampler: Selector
    remover: Selector
    max_size: int
    limiter: RateLimiter
    max_times_sampled: int = 0
    """An item leaves once it has been drawn this often. With 0 there is no limit."""
    signature: Nest = None
    """A nest whose leaves have a shape and a dtype. With None, the first item decides."""
    has_extensions: bool = False
    """Whether Reverb extensions are attached. No copy of the table has them."""

    @classmethod
    def of(cls, info: TableInfo, signature: Nest) -> "TableSpec":
        """The spec of a table with these settings. A `TableInfo` lacks the structure of the signature."""
        return cls(
            name=info.name,
            sampler=Selector.parse(info.sampler),
            remover=Selector.parse(info.remover),
            max_size=info.max_size,
            limiter=info.rate_limiter,
            max_times_sampled=info.max_times_sampled,
            signature=signature,
        )

    def info(self) -> TableInfo:
        """The table while it is empty."""
        return TableInfo(
            name=self.name,
            sampler=str(self.sampler),
            remover=str(self.remover),
            max_size=self.max_size,
            max_times_sampled=self.max_times_sampled,
            samples_per_insert=self.limiter.samples_per_insert,
            min_size=self.limiter.min_size_to_sample,
            min_diff=self.limiter.min_diff,
            max_diff=self.limiter.max_diff,
            signature=None if self.signature is None else columns(self.signature),
        )


def side_tables(name: str, names: Container[str]) -> list[str]:
    """Those of `names` that are heaps over the items of table `name`, which they hold under the same keys."""
    return [side for side in (f"{name}/max_heap", f"{name}/min_heap") if side in names]


def check_tables(tables: Sequence[TableInfo], engine: str = "reverb") -> None:
    """Refuses tables that could never be sampled, and warns of those that would not fit in memory."""
    check_settings(tables)
    warn_unless_memory_suffices(total_estimate(tables, Storage(engine)))


def check_settings(tables: Sequence[TableInfo]) -> None:
    """Refuses tables that could never be sampled."""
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


def total_estimate(tables: Sequence[TableInfo], storage: Storage) -> Estimate:
    """The memory of all these tables when they are full. Side tables hold no items of their own."""
    names = [table.name for table in tables]
    sides = {side for name in names for side in side_tables(name, names)}
    estimates = [table.estimate(storage) for table in tables if table.name not in sides]
    without_repeats = sum(each.without_repeats for each in estimates)
    if sides and storage.engine == "reverb":  # Their writer shares no frames.
        return Estimate(without_repeats, without_repeats)
    return Estimate(sum(each.likely for each in estimates), without_repeats)


def warn_unless_memory_suffices(estimate: Estimate) -> None:
    """Warns if this process cannot have the memory that replay is likely to need."""
    needed, free = estimate.likely, allowance.available_memory()
    if needed > free:
        _log.warning(
            f"when full, replay needs about {needed / 2**30:,.1f} GiB, but {free / 2**30:,.1f} GiB of memory is "
            "free. Lower --max-replay-size, unless the run is too short to fill it or the observations compress well."
        )


def differences(actual: TableInfo, declared: TableInfo) -> str:
    """The settings in which two tables differ, in words, or "" if there are none."""
    found = []
    for field in dataclasses.fields(declared):
        is_now, should_be = getattr(actual, field.name), getattr(declared, field.name)
        if field.compare and is_now != should_be:
            found.append(f"{field.name} is {is_now}, not {should_be}")
    return "; ".join(found)
