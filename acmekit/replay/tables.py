"""Declaring tables, and converting between a declared `Table` and its `TableInfo`.

A `Table` is `reverb.Table` where Reverb is installed, and `declarations.Table` elsewhere. No other module needs to know
which.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, Protocol

from acmekit.errors import UsageError
from acmekit.replay import declarations, sizing
from acmekit.replay.declarations import InfoView, Table
from acmekit.replay.reverb import packed
from acmekit.replay.reverb import tables as reverb_tables
from acmekit.replay.reverb.loading import has_reverb
from acmekit.replay.spec import RateLimiter, TableInfo, signatures
from acmekit.replay.spec.table import main_tables
from acmekit.trees import Nest

_log = logging.getLogger(__name__)


def table_module() -> ModuleType:
    """The module from which `Table`, `selectors` and `rate_limiters` come. The first call imports Reverb."""
    return reverb_tables.patched_reverb() if has_reverb() else declarations


def signature(spec: Nest) -> Nest:
    """A table's signature, as `Table(signature=...)` takes it.

    Args:
        spec: A pytree of specs or example arrays for one item. A Python float means float32.

    Returns:
        The same pytree of `tf.TensorSpec`s or, where Reverb is not installed, of `FieldSpec`s.
    """
    return _as_declared(signatures.build(spec))


def _as_declared(field_specs: Nest) -> Nest:
    return reverb_tables.tensor_specs(field_specs) if has_reverb() else field_specs


def describe(table: Table | InfoView) -> TableInfo:
    """The settings and counts of a `Table`, or of its `info`.

    On Reverb 0.7 this is unsafe while other threads use the table, so during a run ask the client's `tables()`.
    """
    if isinstance(table, Table):
        return table.info.described
    if isinstance(table, InfoView):
        return table.described
    return reverb_tables.describe(table)


def make_table(info: TableInfo) -> Table:
    """An empty `Table` with these settings, without extensions."""
    module = table_module()
    return module.Table(
        name=info.name,
        sampler=info.sampler.make(module.selectors),
        remover=info.remover.make(module.selectors),
        max_size=info.max_size,
        rate_limiter=_make_limiter(info.rate_limiter, module.rate_limiters),
        max_times_sampled=info.max_times_sampled,
        signature=_as_declared(info.signature),
    )


def _make_limiter(limiter: RateLimiter, rate_limiters: Any) -> RateLimiter:
    ratio, min_size, min_diff, max_diff = limiter
    if not limiter.has_ratio:
        return rate_limiters.MinSize(min_size)
    if (ratio, min_size, min_diff) == (1, 1, 0) and float(max_diff).is_integer():
        return rate_limiters.Queue(int(max_diff))
    return rate_limiters.SampleToInsertRatio(ratio, min_size, (min_diff, max_diff))


def packed_tables(tables: Sequence[Table]) -> list[Table]:
    """Copies of empty tables for Reverb to hold packed. A table whose items may vary in size is returned as it is."""
    # The writer for a table with side tables cannot share frames.
    shares_frames = not main_tables([table.name for table in tables])
    copies = []
    for table in tables:
        info = describe(table)
        copies.append(make_table(packed.packed_copy(info, shares_frames)) if packed.can_pack(info) else table)
    return copies


@contextlib.contextmanager
def counted_by(table: Table, read_counts: Callable[[], TableInfo]) -> Iterator[None]:
    """A block in which a table's `info`, `can_sample` and `can_insert` follow the memory engine, as on a server."""
    if isinstance(table, Table):
        table.read_counts = read_counts
        try:
            yield
        finally:
            table.read_counts = None
    else:
        with reverb_tables.counted_by(table, read_counts):
            yield


def check_tables(tables: Sequence[TableInfo], engine: str = "reverb") -> None:
    """Refuses tables that could never be sampled, and warns of those that would not fit in memory."""
    check_settings(tables)
    sizing.warn_unless_memory_suffices(sizing.total_estimate(tables, sizing.Storage(engine)))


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

    # Room for one super-batch and one insert, and never less than Reverb itself demands.
    super_batch = config.batch_size * getattr(config, "num_sgd_steps_per_step", 1)
    needed = max(super_batch + ratio, 2 * max(1.0, ratio))
    if high - low < needed:
        _log.info(
            f"widening the rate limiter's range from {high - low:,g} to {needed:,g} samples, "
            f"so that {super_batch:,} can be drawn at once"
        )
        if not isinstance(buffer, tuple):
            low = centre - needed / 2
        high = low + needed * (1 + 1e-9)  # Rounding must not leave the range under Reverb's minimum.
    return limiters.SampleToInsertRatio(ratio, min_size, (low, high))
