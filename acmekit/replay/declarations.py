"""Reverb's `Table`, `selectors` and `rate_limiters` as plain declarations, for where it cannot be installed.

The names, the arguments and the checks are Reverb's, so that one builder serves both.
"""

import dataclasses
import sys
from collections.abc import Sequence

from acmekit.replay.limiter import RateLimiter
from acmekit.replay.spec import Selector, TableSpec
from acmekit.trees import Nest


class selectors:
    """The samplers and removers of `reverb.selectors`."""

    @staticmethod
    def Uniform() -> Selector:
        """Every item is equally likely."""
        return Selector("Uniform")

    @staticmethod
    def Prioritized(priority_exponent: float) -> Selector:
        """Items are drawn in proportion to their priority to this power."""
        if priority_exponent < 0:
            raise ValueError(f"priority_exponent must not be negative, but it is {priority_exponent}.")
        return Selector("Prioritized", float(priority_exponent))

    @staticmethod
    def Fifo() -> Selector:
        """The oldest item."""
        return Selector("Fifo")

    @staticmethod
    def Lifo() -> Selector:
        """The newest item."""
        return Selector("Lifo")

    @staticmethod
    def MinHeap() -> Selector:
        """The item with the lowest priority."""
        return Selector("MinHeap")

    @staticmethod
    def MaxHeap() -> Selector:
        """The item with the highest priority."""
        return Selector("MaxHeap")


class rate_limiters:
    """The limiters of `reverb.rate_limiters`."""

    @staticmethod
    def MinSize(min_size_to_sample: int) -> RateLimiter:
        """Blocks samples until the table holds this many items, and never blocks inserts."""
        return rate_limiters.SampleToInsertRatio(1.0, min_size_to_sample, (-sys.float_info.max, sys.float_info.max))

    @staticmethod
    def SampleToInsertRatio(
        samples_per_insert: float, min_size_to_sample: int, error_buffer: float | Sequence[float]
    ) -> RateLimiter:
        """Holds a ratio of samples to inserts. `error_buffer` is the slack on either side, or the two bounds."""
        if min_size_to_sample < 1 or samples_per_insert <= 0:
            raise ValueError("min_size_to_sample must be at least 1, and samples_per_insert above 0.")
        centre = samples_per_insert * min_size_to_sample
        if isinstance(error_buffer, Sequence):
            low, high = error_buffer
        else:
            low, high = centre - error_buffer, centre + error_buffer
        narrowest = 2 * max(1.0, samples_per_insert)
        if high - low < narrowest or low > centre:
            raise ValueError(
                f"error_buffer gives the range {low:g} to {high:g}, which must be at least "
                f"{narrowest:g} wide and must not start above {centre:g}."
            )
        return RateLimiter(samples_per_insert, min_size_to_sample, low, high)

    @staticmethod
    def Queue(size: int) -> RateLimiter:
        """Allows one sample for each insert, with at most `size` items unread."""
        return RateLimiter(1.0, 1, 0.0, float(size))

    Stack = Queue
    RateLimiter = RateLimiter


@dataclasses.dataclass(frozen=True)
class DeclaredInfo:
    """The fields of `reverb.Table.info` that say what was declared, and the whole declaration."""

    name: str
    max_size: int
    max_times_sampled: int
    signature: Nest
    spec: TableSpec


class Table:
    """The arguments of `reverb.Table`. Its `info` has the name, the sizes and the signature."""

    def __init__(
        self,
        name: str,
        sampler: Selector,
        remover: Selector,
        max_size: int,
        rate_limiter: RateLimiter,
        max_times_sampled: int = 0,
        extensions: Sequence[object] = (),
        signature: Nest = None,
    ) -> None:
        if not name or max_size <= 0:
            raise ValueError(f"a table needs a name and a max_size above 0, not {name!r} and {max_size}.")
        has_selectors = isinstance(sampler, Selector) and isinstance(remover, Selector)
        if not (has_selectors and isinstance(rate_limiter, RateLimiter)):
            raise TypeError(
                "a table takes instances, as in replay.selectors.Fifo() and replay.rate_limiters.MinSize(1)."
            )
        spec = TableSpec(
            name=name,
            sampler=sampler,
            remover=remover,
            max_size=int(max_size),
            limiter=rate_limiter,
            max_times_sampled=max(0, max_times_sampled),
            signature=signature,
            has_extensions=bool(list(extensions)),
        )
        self.name = name
        self.info = DeclaredInfo(name, max_size, spec.max_times_sampled, signature, spec)
        self.described = spec.info()

    @classmethod
    def queue(cls, name: str, max_size: int, extensions: Sequence[object] = (), signature: Nest = None) -> "Table":
        """A table whose items are each read once, oldest first."""
        limiter = rate_limiters.Queue(max_size)
        return cls(name, selectors.Fifo(), selectors.Fifo(), max_size, limiter, 1, extensions, signature)

    @classmethod
    def stack(cls, name: str, max_size: int, extensions: Sequence[object] = (), signature: Nest = None) -> "Table":
        """A table whose items are each read once, newest first."""
        limiter = rate_limiters.Stack(max_size)
        return cls(name, selectors.Lifo(), selectors.Lifo(), max_size, limiter, 1, extensions, signature)

    def __repr__(self) -> str:
        return f"Table({self.name!r})"
