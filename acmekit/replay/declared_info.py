"""`reverb.Table.info` as plain values with the same names, for where Reverb cannot be installed."""

import dataclasses
from typing import NamedTuple

from acmekit.replay.spec import Selector, TableInfo, TableSpec
from acmekit.trees import Nest


class PrioritizedOptions(NamedTuple):
    """The setting of a Prioritized selector."""

    priority_exponent: float


class HeapOptions(NamedTuple):
    """The setting of a MinHeap or MaxHeap selector."""

    min_heap: bool


class SelectorOptions:
    """Reverb's description of a sampler or remover, which is a protocol buffer with one of five fields set."""

    def __init__(self, selector: Selector) -> None:
        self._kind = "heap" if selector.kind.endswith("Heap") else selector.kind.lower()
        self.fifo = self._kind == "fifo"
        self.lifo = self._kind == "lifo"
        self.uniform = self._kind == "uniform"
        self.prioritized = PrioritizedOptions(selector.exponent or 0.0)
        self.heap = HeapOptions(selector.kind == "MinHeap")
        self.is_deterministic = self._kind not in ("uniform", "prioritized")

    def WhichOneof(self, group: str) -> str:
        """The name of the field that is set. The one `group` is "distribution"."""
        return self._kind

    def HasField(self, name: str) -> bool:
        """Whether this field is the one that is set."""
        return name == self._kind

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SelectorOptions) and vars(self) == vars(other)


class CallStats(NamedTuple):
    """How many inserts or samples a limiter has let through."""

    completed: int


class RateLimiterInfo(NamedTuple):
    """Reverb's description of a limiter."""

    samples_per_insert: float
    min_size_to_sample: int
    min_diff: float
    max_diff: float
    insert_stats: CallStats
    sample_stats: CallStats


@dataclasses.dataclass(frozen=True)
class DeclaredInfo:
    """A table's settings and counts under Reverb's names, and again in acmekit's own terms."""

    name: str
    sampler_options: SelectorOptions
    remover_options: SelectorOptions
    max_size: int
    max_times_sampled: int
    rate_limiter_info: RateLimiterInfo
    signature: Nest
    current_size: int
    spec: TableSpec
    described: TableInfo

    @classmethod
    def of(cls, spec: TableSpec, now: TableInfo) -> "DeclaredInfo":
        """The info of the table that `spec` declares, with the counts of `now`."""
        return cls(
            name=spec.name,
            sampler_options=SelectorOptions(spec.sampler),
            remover_options=SelectorOptions(spec.remover),
            max_size=spec.max_size,
            max_times_sampled=spec.max_times_sampled,
            rate_limiter_info=RateLimiterInfo(*spec.limiter, CallStats(now.inserts), CallStats(now.samples)),
            signature=spec.signature,
            current_size=now.size,
            spec=spec,
            described=dataclasses.replace(spec.info(), size=now.size, inserts=now.inserts, samples=now.samples),
        )
