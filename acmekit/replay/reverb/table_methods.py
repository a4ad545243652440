"""What a `reverb.Table` needs in order to be the same on every stack and engine."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import reverb
from reverb import pybind

from acmekit.errors import UsageError
from acmekit.replay.reverb import conversion
from acmekit.replay.spec import TableInfo


def init_rate_limiter(
    self: reverb.rate_limiters.RateLimiter, *arguments: Any, internal_limiter: object = None, **keywords: Any
) -> None:
    """Makes a limiter from its four numbers. Reverb 0.7 takes only a C++ limiter, as its subclasses still pass."""
    if len(arguments) == 1 and not keywords:
        (internal_limiter,) = arguments
    self.internal_limiter = internal_limiter or pybind.RateLimiter(*arguments, **keywords)


def replace(
    self: reverb.Table,
    name: str | None = None,
    sampler: object = None,
    remover: object = None,
    max_size: int | None = None,
    rate_limiter: object = None,
    max_times_sampled: int | None = None,
    extensions: object = None,
    signature: object = None,
) -> reverb.Table:
    """An empty table with the settings of this one, but for those given. Reverb 0.7 lacks this method."""
    spec = conversion.spec_of_table(self)
    if spec.has_extensions and extensions is None:
        raise UsageError(f"Reverb 0.7 cannot copy the extensions of table {spec.name!r}.\nGive them as extensions=.")
    return reverb.Table(
        name=spec.name if name is None else name,
        sampler=sampler or spec.sampler.make(reverb.selectors),
        remover=remover or spec.remover.make(reverb.selectors),
        max_size=spec.max_size if max_size is None else max_size,
        rate_limiter=rate_limiter or reverb.rate_limiters.RateLimiter(*spec.limiter),
        max_times_sampled=self.info.max_times_sampled if max_times_sampled is None else max_times_sampled,
        extensions=extensions or (),
        signature=spec.signature if signature is None else signature,
    )


@contextlib.contextmanager
def counted_by(table: reverb.Table, read_counts: Callable[[], TableInfo]) -> Iterator[None]:
    """A block in which a table answers with the memory engine's counts. A subclass, or one in use, is left alone."""
    if type(table) is not reverb.Table:
        yield
        return
    table.read_counts = read_counts
    table.__class__ = _TableInMemory
    try:
        yield
    finally:
        table.__class__ = reverb.Table
        del table.read_counts


class _TableInMemory(reverb.Table):
    """A table that the memory engine runs. It answers with that engine's counts, as its C++ table stays empty."""

    read_counts: Callable[[], TableInfo]

    @property
    def info(self) -> Any:
        """The table's settings and counts, as Reverb describes them."""
        info, counts = super().info, self.read_counts()
        info.current_size = counts.size
        info.rate_limiter_info.insert_stats.completed = counts.inserts
        info.rate_limiter_info.sample_stats.completed = counts.samples
        return info

    def can_sample(self, num_samples: int) -> bool:
        """Whether the limiter would allow this many samples now."""
        return self.read_counts().can_sample(num_samples)

    def can_insert(self, num_inserts: int) -> bool:
        """Whether the limiter would allow this many inserts now."""
        return self.read_counts().can_insert(num_inserts)
