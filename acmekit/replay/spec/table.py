"""`TableInfo`, the one record of a table, from which every engine builds its own."""

import dataclasses
import functools
import math
from collections.abc import Collection, Container, Mapping
from typing import Any

from acmekit.replay.spec import signatures
from acmekit.replay.spec.limiter import RateLimiter
from acmekit.trees import Nest


class Selector(str):
    """A sampler or a remover. It is the text that declares it, such as "Fifo" or "Prioritized(0.6)".

    Attributes:
        kind: The name of Reverb's class: Uniform, Prioritized, Fifo, Lifo, MinHeap or MaxHeap.
        exponent: The power to which Prioritized raises the priorities. None for the other kinds.
    """

    kind: str
    exponent: float | None

    def __new__(cls, kind: str, exponent: float | None = None) -> "Selector":
        selector = super().__new__(cls, kind if exponent is None else f"{kind}({exponent:.15g})")
        selector.kind = kind
        selector.exponent = exponent
        return selector

    @staticmethod
    @functools.cache
    def parse(text: str) -> "Selector":
        """The selector that this text declares."""
        kind, _, exponent = text.removesuffix(")").partition("(")
        return Selector(kind, float(exponent) if exponent else None)

    @property
    def uses_priorities(self) -> bool:
        """Whether the items' priorities affect what it picks."""
        return self.kind in ("MinHeap", "MaxHeap") or bool(self.exponent)

    def make(self, selectors: object) -> Any:
        """This selector as a `Table` takes it, from `reverb.selectors` or its stand-in."""
        constructor = getattr(selectors, self.kind)
        return constructor() if self.exponent is None else constructor(self.exponent)


@dataclasses.dataclass(frozen=True)
class TableInfo:
    """A table's settings, which decide equality, and its counts at one moment. `describe` reads it from a `Table`.

    Attributes:
        name: The table's name.
        sampler: Picks the items to sample.
        remover: Picks the item to drop when the table is full.
        max_size: The most items that it holds.
        max_times_sampled: An item leaves once it has been sampled this often. With 0 there is no limit.
        samples_per_insert: The first of the four settings of its `RateLimiter`. The defaults are `MinSize(1)`.
        min_size: The items that it needs before it can be sampled.
        min_diff: The limiter's lower bound.
        max_diff: The limiter's upper bound.
        signature: A pytree of `FieldSpec`s for one item. With None, the first item decides.
        has_extensions: Whether Reverb extensions are attached. They are neither copied nor stored.
        size: The items that it holds.
        inserts: The items that its limiter has let in.
        samples: The items that have been sampled.
        inserts_waited: Seconds for which a server has held inserts back, waiting for samples.
        samples_waited: Seconds for which a server has held samples back, waiting for inserts.
    """

    name: str
    sampler: Selector
    remover: Selector
    max_size: int
    max_times_sampled: int = 0
    samples_per_insert: float = 1.0
    min_size: int = 1
    min_diff: float = -math.inf
    max_diff: float = math.inf
    signature: Nest = None
    has_extensions: bool = dataclasses.field(default=False, compare=False)

    size: int = dataclasses.field(default=0, compare=False)
    inserts: int = dataclasses.field(default=0, compare=False)
    samples: int = dataclasses.field(default=0, compare=False)
    inserts_waited: float = dataclasses.field(default=0.0, compare=False)
    samples_waited: float = dataclasses.field(default=0.0, compare=False)

    @functools.cached_property
    def columns(self) -> dict[str, signatures.Column]:
        """The shape and dtype of each field, by its path. Empty without a signature."""
        return {} if self.signature is None else signatures.columns(self.signature)

    @functools.cached_property
    def item_bytes(self) -> int:
        """The size of one item's fields."""
        return signatures.num_bytes(self.columns.values())

    @property
    def uses_priorities(self) -> bool:
        """Whether the sampler or the remover looks at priorities."""
        return self.sampler.uses_priorities or self.remover.uses_priorities

    @functools.cached_property
    def rate_limiter(self) -> RateLimiter:
        """The limiter's four settings as one value, which has its arithmetic."""
        return RateLimiter(self.samples_per_insert, self.min_size, self.min_diff, self.max_diff)

    @property
    def limiter(self) -> str:
        """The limiter as it would be declared, such as "MinSize(100)"."""
        return str(self.rate_limiter)

    @property
    def has_ratio(self) -> bool:
        """Whether the limiter ties samples to inserts."""
        return self.rate_limiter.has_ratio

    @property
    def is_queue(self) -> bool:
        """Whether the limiter is a `Queue` or a `Stack`, which is how an agent asks for fresh items."""
        return self.samples_per_insert == 1 and self.min_size == 1 and self.min_diff == 0

    def can_insert(self, count: int = 1) -> bool:
        """Whether the limiter would allow `count` inserts now."""
        return self.rate_limiter.can_insert(count, self.size, self.inserts, self.samples)

    def can_sample(self, count: int = 1) -> bool:
        """Whether the limiter would allow `count` samples now."""
        return self.rate_limiter.can_sample(self.size, self.inserts, self.samples + count - 1)

    @property
    def samples_allowed(self) -> int:
        """How many items are sure to be sampled with no further insert."""
        return self.rate_limiter.samples_allowed(self.size, self.inserts, self.samples, self.max_times_sampled > 0)

    def settings(self) -> dict[str, Any]:
        """The settings other than the name and the signature, as JSON values. Snapshots store these keys."""
        return {
            "sampler": str(self.sampler),
            "remover": str(self.remover),
            "max_size": self.max_size,
            "max_times_sampled": self.max_times_sampled,
            "samples_per_insert": self.samples_per_insert,
            "min_size": self.min_size,
            "min_diff": self.min_diff,
            "max_diff": self.max_diff,
        }

    def counts(self) -> dict[str, int]:
        """The inserts, the samples and the size, by name."""
        return {"inserts": self.inserts, "samples": self.samples, "size": self.size}

    def with_counts(self, inserts: int, samples: int, size: int) -> "TableInfo":
        """The same table with these counts."""
        # A training loop asks for this often, and `dataclasses.replace` would go over every field in Python.
        copy = object.__new__(TableInfo)
        vars(copy).update(vars(self), inserts=inserts, samples=samples, size=size)
        return copy

    def to_json(self, with_signature: bool = True) -> dict[str, Any]:
        """The record as snapshots store it and servers send it. `from_json` reads it back."""
        return {
            "name": self.name,
            **self.settings(),
            "signature": signatures.to_json(self.signature) if with_signature else None,
            **self.counts(),
            "inserts_waited": self.inserts_waited,
            "samples_waited": self.samples_waited,
        }

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "TableInfo":
        parsed = {
            "sampler": Selector.parse(values["sampler"]),
            "remover": Selector.parse(values["remover"]),
            "signature": signatures.from_json(values["signature"]),
        }
        return cls(**{**values, **parsed})

    def __str__(self) -> str:
        return (
            f"table {self.name!r} holds {self.size:,} of {self.max_size:,} items after {self.inserts:,} inserts and "
            f"{self.samples:,} samples; {self.limiter} {'allows' if self.can_insert() else 'blocks'} inserts and "
            f"{'allows' if self.can_sample() else 'blocks'} samples"
        )


def differences(actual: TableInfo, declared: TableInfo) -> str:
    """The settings in which two tables differ, in words, or "" if there are none."""
    expected = declared.settings() | {"signature": declared.columns or None}
    found = actual.settings() | {"signature": actual.columns or None}
    return "; ".join(
        f"{name} is {found[name]}, not {value}" for name, value in expected.items() if found[name] != value
    )


def side_tables(name: str, names: Container[str]) -> list[str]:
    """Those of `names` that are heaps over the items of table `name`, which they hold under the same keys."""
    return [side for side in (f"{name}/max_heap", f"{name}/min_heap") if side in names]


def main_tables(names: Collection[str]) -> dict[str, str]:
    """The name of the main table of each side table among `names`."""
    return {side: name for name in names for side in side_tables(name, names)}
