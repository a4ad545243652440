"""Reverb's `Table`, `selectors` and `rate_limiters` as plain declarations, for where it cannot be installed.

The names, the arguments and the checks are Reverb's, so that one builder serves both.
"""

import numbers
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace

import tree

from acmekit.replay.spec import RateLimiter, Selector, TableInfo, signatures
from acmekit.trees import Nest

# By the limiter's id. Reverb aborts the process when two tables are given the same one.
_TABLE_BY_LIMITER: "weakref.WeakValueDictionary[int, Table]" = weakref.WeakValueDictionary()


class selectors:
    """The samplers and removers of `reverb.selectors`."""

    @staticmethod
    def Uniform() -> Selector:
        """Every item is equally likely."""
        return Selector("Uniform")

    @staticmethod
    def Prioritized(priority_exponent: float) -> Selector:
        """Items are drawn in proportion to their priority to this power."""
        if not priority_exponent >= 0:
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
        if isinstance(error_buffer, int | float):
            low, high = centre - error_buffer, centre + error_buffer
        elif isinstance(error_buffer, Iterable):
            low, high = error_buffer
        else:
            raise TypeError(f"error_buffer must be a Python number, or two numbers, but it is {error_buffer!r}.")
        narrowest = 2 * max(1.0, samples_per_insert)
        if high - low < narrowest or low > centre:
            raise ValueError(
                f"error_buffer gives the range {low:g} to {high:g}, which must be at least "
                f"{narrowest:g} wide and must not start above {centre:g}."
            )
        return RateLimiter(samples_per_insert, _int32("min_size_to_sample", min_size_to_sample), low, high)

    @staticmethod
    def Queue(size: int) -> RateLimiter:
        """Allows one sample for each insert, with at most `size` items unread."""
        return RateLimiter(1.0, 1, 0.0, float(size))

    Stack = Queue
    RateLimiter = RateLimiter


class Table:
    """The arguments and methods of `reverb.Table`. While the memory engine runs it, it has that engine's counts."""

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
        if not isinstance(name, str):
            raise TypeError(f"a table's name must be text, but it is {name!r}.")
        has_selectors = isinstance(sampler, Selector) and isinstance(remover, Selector)
        if not (has_selectors and isinstance(rate_limiter, RateLimiter)):
            raise TypeError(
                "a table takes instances, as in replay.selectors.Fifo() and replay.rate_limiters.MinSize(1)."
            )
        _check_signature(signature)
        self._extensions = list(extensions)
        self._declared = TableInfo(
            name=name,
            sampler=sampler,
            remover=remover,
            max_size=_int32("max_size", max_size),
            max_times_sampled=max(0, _int32("max_times_sampled", max_times_sampled)),
            samples_per_insert=rate_limiter.samples_per_insert,
            min_size=_int32("min_size_to_sample", rate_limiter.min_size_to_sample),
            min_diff=rate_limiter.min_diff,
            max_diff=rate_limiter.max_diff,
            signature=signatures.as_field_specs(signature or None),
            has_extensions=bool(self._extensions),
        )
        if _TABLE_BY_LIMITER.setdefault(id(rate_limiter), self) is not self:
            raise ValueError(f"the rate limiter of table {name!r} belongs to another table. Make one for each.")
        self.name = name
        self._rate_limiter = rate_limiter  # Its id must not be used again while this table exists.
        self.read_counts: Callable[[], TableInfo] | None = None
        """Set by the memory engine while it runs this table."""

    def _now(self) -> TableInfo:
        if self.read_counts is None:
            return self._declared
        return self._declared.with_counts(**self.read_counts().counts())

    @property
    def info(self) -> "InfoView":
        """The table's settings and counts, under Reverb's names."""
        return InfoView(self._now())

    def can_sample(self, num_samples: int) -> bool:
        """Whether the limiter would allow this many samples now."""
        return self._now().can_sample(num_samples)

    def can_insert(self, num_inserts: int) -> bool:
        """Whether the limiter would allow this many inserts now."""
        return self._now().can_insert(num_inserts)

    def replace(
        self,
        name: str | None = None,
        sampler: Selector | None = None,
        remover: Selector | None = None,
        max_size: int | None = None,
        rate_limiter: RateLimiter | None = None,
        max_times_sampled: int | None = None,
        extensions: Sequence[object] | None = None,
        signature: Nest = None,
    ) -> "Table":
        """An empty table with the settings of this one, but for those given."""
        own = self._declared
        return Table(
            name=own.name if name is None else name,
            sampler=sampler or own.sampler,
            remover=remover or own.remover,
            max_size=own.max_size if max_size is None else max_size,
            rate_limiter=rate_limiter or RateLimiter(*own.rate_limiter),
            max_times_sampled=own.max_times_sampled if max_times_sampled is None else max_times_sampled,
            extensions=self._extensions if extensions is None else extensions,
            signature=own.signature if signature is None else signature,
        )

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


class InfoView:
    """A `TableInfo`, which is `described`, under the names that `reverb.Table.info` has."""

    def __init__(self, described: TableInfo) -> None:
        self.described = described
        self.name = described.name
        self.sampler_options = _SelectorOptions(described.sampler)
        self.remover_options = _SelectorOptions(described.remover)
        self.max_size = described.max_size
        self.max_times_sampled = described.max_times_sampled
        self.signature = described.signature
        self.current_size = described.size
        self.rate_limiter_info = SimpleNamespace(
            **described.rate_limiter._asdict(),
            insert_stats=SimpleNamespace(completed=described.inserts),
            sample_stats=SimpleNamespace(completed=described.samples),
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, InfoView) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return repr(self.described)


class _SelectorOptions:
    """A selector as Reverb describes it: a protocol buffer in which one of five fields is set."""

    def __init__(self, selector: Selector) -> None:
        self._field = "heap" if selector.kind.endswith("Heap") else selector.kind.lower()
        self.fifo = self._field == "fifo"
        self.lifo = self._field == "lifo"
        self.uniform = self._field == "uniform"
        self.prioritized = SimpleNamespace(priority_exponent=selector.exponent or 0.0)
        self.heap = SimpleNamespace(min_heap=selector.kind == "MinHeap")
        self.is_deterministic = self._field not in ("uniform", "prioritized")

    def WhichOneof(self, group: str) -> str:
        return self._field

    def HasField(self, name: str) -> bool:
        return name == self._field

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _SelectorOptions) and vars(self) == vars(other)


def _int32(name: str, value: object) -> int:
    if not isinstance(value, numbers.Integral) or not -(2**31) <= int(value) < 2**31:
        raise TypeError(f"{name} must be an integer below 2**31, but it is {value!r}.")
    return int(value)


def _check_signature(signature: Nest) -> None:
    for leaf in tree.flatten(signature) if signature else ():
        if not isinstance(leaf, signatures.FieldSpec):
            raise ValueError(f"a table's signature cannot hold {leaf!r:.80}. Make it with replay.signature(spec).")
