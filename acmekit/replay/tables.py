"""The boundary between the tables that builders declare and the neutral `TableSpec`.

A declared table is a `reverb.Table` where Reverb is installed, and a `declarations.Table` elsewhere.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, Protocol

from acmekit.errors import UsageError
from acmekit.replay import declarations, signatures
from acmekit.replay.declarations import Table
from acmekit.replay.declared_info import DeclaredInfo
from acmekit.replay.limiter import RateLimiter
from acmekit.replay.reverb import conversion, packed
from acmekit.replay.reverb.loading import has_reverb, load_reverb
from acmekit.replay.spec import TableInfo, TableSpec, side_tables
from acmekit.trees import Nest

_log = logging.getLogger(__name__)


def table_module() -> ModuleType:
    """The module from which `Table`, `selectors` and `rate_limiters` come."""
    if not has_reverb():
        return declarations
    reverb = load_reverb()
    if not hasattr(reverb.Table, "replace"):
        from acmekit.replay.reverb import table_methods

        reverb.Table.replace = table_methods.replace
        reverb.rate_limiters.RateLimiter.__init__ = table_methods.init_rate_limiter
    return reverb


@contextlib.contextmanager
def counted_by(table: Table, read_counts: Callable[[], TableInfo]) -> Iterator[None]:
    """A block in which a table's `info`, `can_sample` and `can_insert` follow the memory engine, as on a server."""
    if isinstance(table, Table):
        table.read_counts = read_counts
        try:
            yield
        finally:
            table.read_counts = spec_of(table).info
        return
    from acmekit.replay.reverb import table_methods

    with table_methods.counted_by(table, read_counts):
        yield


def signature(spec: Nest) -> Nest:
    """The `tf.TensorSpec`s for a nest of specs or example arrays, as `Table(signature=...)` takes them.

    Where Reverb is not installed they are `FieldSpec`s.
    """
    return conversion.tensor_specs(spec) if has_reverb() else signatures.build(spec)


def spec_of(table: Table) -> TableSpec:
    """What a table declares."""
    return table.info.spec if isinstance(table, Table) else conversion.spec_of_table(table)


def is_table_or_info(thing: object) -> bool:
    """Whether this is a table or a table's `info`, of either kind."""
    info = getattr(thing, "info", thing)
    return isinstance(info, DeclaredInfo) or conversion.is_reverb_info(info)


def info_of(table_or_info: Table | DeclaredInfo) -> tuple[TableInfo, Nest]:
    """The settings and counts of a table, or of its `info`, and its signature."""
    info: Any = getattr(table_or_info, "info", table_or_info)
    if isinstance(info, DeclaredInfo):
        return info.described, info.signature
    return conversion.table_info(info, info.signature), info.signature


def describe(table: Table) -> TableInfo:
    """Reads a `Table`. On Reverb 0.7 this is unsafe while other threads run, so ask a `Client` during a run."""
    return info_of(table)[0]


def make_table(spec: TableSpec) -> Table:
    """An empty table with this spec, without extensions."""
    return table_module().Table(
        name=spec.name,
        sampler=spec.sampler.make(table_module().selectors),
        remover=spec.remover.make(table_module().selectors),
        max_size=spec.max_size,
        rate_limiter=_make_limiter(spec.limiter),
        max_times_sampled=spec.max_times_sampled,
        signature=signatures.with_text_keys(spec.signature) if has_reverb() else spec.signature,
    )


def _make_limiter(limiter: RateLimiter) -> RateLimiter:
    limiters = table_module().rate_limiters
    ratio, min_size, min_diff, max_diff = limiter
    if not limiter.has_ratio:
        return limiters.MinSize(min_size)
    if (ratio, min_size, min_diff) == (1, 1, 0) and float(max_diff).is_integer():
        return limiters.Queue(int(max_diff))
    return limiters.SampleToInsertRatio(ratio, min_size, (min_diff, max_diff))


def packed_table(table: Table, keeps_frames_apart: bool = True) -> Table:
    """A copy of an empty table that packs its items, or the table itself if its items vary in size."""
    spec = spec_of(table)
    return make_table(packed.packed_spec(spec, keeps_frames_apart)) if packed.can_pack(spec) else table


def packed_tables(tables: Sequence[Table]) -> list[Table]:
    """`packed_table` of each. The writer for side tables shares no frames, so with those the items stay whole."""
    names = [table.name for table in tables]
    has_side_tables = any(side_tables(name, names) for name in names)
    return [packed_table(table, keeps_frames_apart=not has_side_tables) for table in tables]


class RatioConfig(Protocol):
    """The settings from which `ratio_limiter` makes a limiter. `ReplayConfig` has them, and so do Acme's configs."""

    @property
    def batch_size(self) -> int:
        """Items in each gradient update."""

    @property
    def min_replay_size(self) -> int:
        """Items in replay before learning starts."""

    @property
    def samples_per_insert(self) -> float | None:
        """Items sampled for each one inserted. With 0 or None there is no ratio."""

    @property
    def samples_per_insert_tolerance_rate(self) -> float:
        """The limiter's slack, as a share of `min_replay_size × samples_per_insert`."""


def ratio_limiter(config: RatioConfig) -> RateLimiter:
    """`SampleToInsertRatio` from a config's replay fields, or `MinSize` when it sets no ratio.

    The fields `error_buffer` and `num_sgd_steps_per_step` are optional. So is `items_per_step`, for an adder that
    stores each step several times: the size and the ratio then count real steps.
    """
    limiters = table_module().rate_limiters
    copies = getattr(config, "items_per_step", 1)
    min_size = min(copies * config.min_replay_size, 2**31 - 1)
    if not config.samples_per_insert:
        return limiters.MinSize(min_size)

    ratio = config.samples_per_insert / copies
    centre = min_size * ratio
    buffer = getattr(config, "error_buffer", None)
    if buffer is None:
        buffer = centre * config.samples_per_insert_tolerance_rate
    low, high = buffer if isinstance(buffer, tuple) else (centre - buffer, centre + buffer)
    if low > min(high, centre):
        raise UsageError(
            f"error_buffer gives the range {low:,g} to {high:,g}, but its first number may exceed neither the second "
            f"nor min_replay_size × samples_per_insert ({centre:,g}).\nChange --error-buffer."
        )

    # Room for one dataset element and one insert, and never less than Reverb itself demands.
    element = config.batch_size * getattr(config, "num_sgd_steps_per_step", 1)
    needed = max(element + ratio, 2 * max(1.0, ratio))
    if high - low < needed:
        _log.info(
            f"widening the rate limiter's range from {high - low:,g} to {needed:,g} samples, "
            f"so that {element:,} can be drawn at once"
        )
        if not isinstance(buffer, tuple):
            low = centre - needed / 2
        high = low + needed * (1 + 1e-9)  # Rounding must not leave the range under Reverb's minimum.
    return limiters.SampleToInsertRatio(ratio, min_size, (low, high))
