"""Reverb's `Table`, selectors and limiters as plain declarations, for Pythons on which it cannot be installed."""

import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from acmekit.replay.signatures import columns
from acmekit.replay.tables import TableInfo
from acmekit.trees import Nest


def _prioritized(priority_exponent: float) -> str:
    if priority_exponent < 0:
        raise ValueError(f"priority_exponent must not be negative, but it is {priority_exponent}.")
    return f"Prioritized({priority_exponent:.15g})"


selectors = SimpleNamespace(
    Prioritized=_prioritized,
    **{name: lambda name=name: name for name in ("Uniform", "Fifo", "Lifo", "MinHeap", "MaxHeap")},
)


class RateLimiter(NamedTuple):
    samples_per_insert: float
    min_size_to_sample: int
    min_diff: float
    max_diff: float


def _min_size(min_size_to_sample: int) -> RateLimiter:
    return _ratio(1.0, min_size_to_sample, (-sys.float_info.max, sys.float_info.max))


def _ratio(samples_per_insert: float, min_size_to_sample: int, error_buffer: Any) -> RateLimiter:
    if min_size_to_sample < 1 or samples_per_insert <= 0:
        raise ValueError("min_size_to_sample must be at least 1, and samples_per_insert above 0.")
    centre = samples_per_insert * min_size_to_sample
    low, high = error_buffer if isinstance(error_buffer, Sequence) else (centre - error_buffer, centre + error_buffer)
    if high - low < 2 * max(1.0, samples_per_insert) or low > centre:
        raise ValueError(
            f"error_buffer gives the range {low:g} to {high:g}, which must be at least "
            f"{2 * max(1.0, samples_per_insert):g} wide and must not start above {centre:g}."
        )
    return RateLimiter(samples_per_insert, min_size_to_sample, low, high)


def _queue(size: int) -> RateLimiter:
    return RateLimiter(1.0, 1, 0.0, float(size))


rate_limiters = SimpleNamespace(
    RateLimiter=RateLimiter, MinSize=_min_size, SampleToInsertRatio=_ratio, Queue=_queue, Stack=_queue
)


class Table:
    """The arguments of `reverb.Table`. Its `info` has the name, the sizes and the signature."""

    def __init__(
        self,
        name: str,
        sampler: str,
        remover: str,
        max_size: int,
        rate_limiter: RateLimiter,
        max_times_sampled: int = 0,
        extensions: Sequence[Any] = (),
        signature: Nest = None,
    ) -> None:
        if not name or max_size <= 0:
            raise ValueError(f"a table needs a name and a max_size above 0, not {name!r} and {max_size}.")
        if not (isinstance(sampler, str) and isinstance(remover, str) and isinstance(rate_limiter, RateLimiter)):
            raise TypeError(
                "a table takes instances, as in replay.selectors.Fifo() and replay.rate_limiters.MinSize(1)."
            )
        self.name, self._extensions = name, list(extensions)
        fields, limit = None if signature is None else columns(signature), max(0, max_times_sampled)
        self.described = TableInfo(name, sampler, remover, int(max_size), limit, *rate_limiter, fields)
        self.info = SimpleNamespace(
            name=name, max_size=max_size, max_times_sampled=limit, signature=signature, described=self.described
        )

    @classmethod
    def queue(cls, name: str, max_size: int, extensions: Sequence[Any] = (), signature: Nest = None) -> "Table":
        return cls(name, "Fifo", "Fifo", max_size, _queue(max_size), 1, extensions, signature)

    @classmethod
    def stack(cls, name: str, max_size: int, extensions: Sequence[Any] = (), signature: Nest = None) -> "Table":
        return cls(name, "Lifo", "Lifo", max_size, _queue(max_size), 1, extensions, signature)

    def __repr__(self) -> str:
        return f"Table({self.name!r}, extensions={self._extensions})"
