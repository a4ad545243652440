"""A table's rate limiter as one value, with all of its arithmetic. The rules are Reverb's."""

import bisect
import math
from typing import NamedTuple

# Reverb writes "no limit" as the largest float.
_UNLIMITED = 1e300
_MOST_SAMPLES = 2**62


class RateLimiter(NamedTuple):
    """Keeps a table's *diff*, which is inserts × `samples_per_insert` − samples, from `min_diff` to `max_diff`.

    Below `min_size_to_sample` items, nothing may be sampled and anything may be inserted. In the methods, `inserts`
    and `samples` are the table's totals so far, and `size` is the number of items that it holds.
    """

    samples_per_insert: float
    min_size_to_sample: int
    min_diff: float = -math.inf
    max_diff: float = math.inf

    @property
    def has_ratio(self) -> bool:
        """Whether it limits the diff at all, as a `MinSize` limiter does not."""
        return self.max_diff < _UNLIMITED or self.min_diff > -_UNLIMITED

    def diff(self, inserts: int, samples: int) -> float:
        """The quantity that the limiter keeps between its bounds."""
        return inserts * self.samples_per_insert - samples

    def can_insert(self, count: int, size: int, inserts: int, samples: int) -> bool:
        """Whether `count` more items would be let in now."""
        return self.diff(inserts + count, samples) <= self.max_diff or size + count <= self.min_size_to_sample

    def inserts_allowed(self, wanted: int, size: int, inserts: int, samples: int) -> int:
        """How many of the wanted items would be let in now."""
        if self.can_insert(wanted, size, inserts, samples):
            return wanted

        def is_refused(count: int) -> bool:
            return not self.can_insert(count, size, inserts, samples)

        return bisect.bisect_left(range(1, wanted + 1), True, key=is_refused)

    def can_sample(self, size: int, inserts: int, samples: int) -> bool:
        """Whether one item could be drawn now."""
        return size >= self.min_size_to_sample and self.diff(inserts, samples) - 1 >= self.min_diff

    def samples_allowed(self, size: int, inserts: int, samples: int, draws_remove: bool = False) -> int:
        """How many items are sure to be drawn with no further insert. With `draws_remove`, a draw may take its item."""
        if size < self.min_size_to_sample:
            return 0
        allowed = min(self.diff(inserts, samples) - self.min_diff, _MOST_SAMPLES)
        if draws_remove:
            allowed = min(allowed, size - self.min_size_to_sample + 1)
        return int(max(0, allowed))

    def samples_owed(self, inserts: int, samples: int) -> float:
        """The samples that the ratio calls for beyond those taken, counting from the insert that allows sampling."""
        return self.diff(inserts - self.min_size_to_sample + 1, samples)

    def is_behind(self, inserts: int, samples: int) -> bool:
        """Whether fewer samples were taken than the ratio asks for the inserts beyond the minimum size."""
        return self.has_ratio and self.diff(inserts, samples) > self.diff(self.min_size_to_sample, 0)

    def samples_to_admit(self, count: int, inserts: int, samples: int) -> int:
        """How many items to draw so that `count` more are let in or, if that is too many, as many as may be drawn."""
        needed = math.ceil(self.diff(inserts + count, samples) - self.max_diff)
        return min(needed, math.floor(self.diff(inserts, samples) - self.min_diff))

    def __str__(self) -> str:
        if not self.has_ratio:
            return f"MinSize({self.min_size_to_sample})"
        return (
            f"SampleToInsertRatio(samples_per_insert={self.samples_per_insert:g}, "
            f"min_size_to_sample={self.min_size_to_sample}, error_buffer=({self.min_diff:g}, {self.max_diff:g}))"
        )
