"""Reverb's samplers and removers, for a batch at a time."""

from typing import Any

import numpy as np

from acmekit.replay.memory.items import Items
from acmekit.replay.tables import parse_selector

# Wide, shallow trees, since each level costs a few NumPy calls whatever its width.
_FAN_OUT, _TOP_WIDTH = 16, 4096
_MAX_BACKLOG = 64


class Selector:
    """Uniform, and the base of the others."""

    is_ordered = False
    """Whether `pick` gives distinct slots, best first, rather than independent draws."""

    def __init__(self, items: Items, random: np.random.Generator) -> None:
        self._items, self._random = items, random

    def added(self, slots: np.ndarray) -> None:
        self.changed(slots)

    def changed(self, slots: np.ndarray) -> None:
        """These items have new priorities, or have left."""

    def pick(self, count: int) -> np.ndarray:
        return self._items.slots[self._random.integers(self._items.size, size=count)]

    def weights(self, slots: np.ndarray) -> np.ndarray | None:
        """None while every item is equally likely."""
        return None

    def total(self) -> float:
        """The sum of every item's weight."""
        return 0.0


class ByAge(Selector):
    """Fifo and Lifo: a log of keys, from which those that have left are dropped when they are met."""

    is_ordered = True

    def __init__(self, items: Items, random: np.random.Generator, newest_first: bool) -> None:
        super().__init__(items, random)
        self._log, self._start, self._end = np.zeros(2 * items.capacity, np.int64), 0, 0
        self._newest_first = newest_first

    def added(self, slots: np.ndarray) -> None:
        if self._end + len(slots) > len(self._log):
            keys = self._log[self._start : self._end]
            keys = keys[self._items.holds(keys)]
            self._log[: len(keys)], self._start, self._end = keys, 0, len(keys)
        self._log[self._end : self._end + len(slots)] = self._items.keys[slots]
        self._end += len(slots)

    def pick(self, count: int) -> np.ndarray:
        log, span = self._log[self._start : self._end][:: -1 if self._newest_first else 1], 2 * count
        while len(keys := log[:span][self._items.holds(log[:span])]) < count and span < len(log):
            span *= 4
        gone = min(span, len(log)) - len(keys)
        log[gone : gone + len(keys)] = keys
        if self._newest_first:
            self._end -= gone
        else:
            self._start += gone
        return self._items.slots_of(keys[:count])


class _Tree(Selector):
    """`_levels[0]` has a value for each slot. Those above are brought up to date when they are needed."""

    def __init__(self, items: Items, random: np.random.Generator, empty: Any, top_width: int) -> None:
        super().__init__(items, random)
        widths = [items.capacity]
        while widths[-1] > top_width:
            widths.append(-(-widths[-1] // _FAN_OUT))
        widths = [width * _FAN_OUT for width in widths[1:]] + widths[-1:]
        self._levels = [np.full(width, empty) if empty else np.zeros(width) for width in widths]
        self._families = [level.reshape(-1, _FAN_OUT) for level in self._levels[:-1]]
        self._backlog: list[np.ndarray] = []

    def _set(self, slots: np.ndarray, values: np.ndarray) -> None:
        self._levels[0][slots] = values
        self._backlog.append(slots)
        if len(self._backlog) > _MAX_BACKLOG:
            self._settle()

    def _settle(self) -> None:
        if self._backlog:
            nodes, self._backlog = np.concatenate(self._backlog), []
            for families, above in zip(self._families, self._levels[1:], strict=True):
                nodes = nodes // _FAN_OUT
                above[nodes] = self._combine(families.take(nodes, 0))

    def _combine(self, families: np.ndarray) -> np.ndarray:
        raise NotImplementedError


class Prioritized(_Tree):
    def __init__(self, items: Items, random: np.random.Generator, exponent: float) -> None:
        super().__init__(items, random, 0.0, _TOP_WIDTH)
        self._exponent = exponent

    def changed(self, slots: np.ndarray) -> None:
        priorities = self._items.priorities[slots]
        self._set(slots, priorities**self._exponent * ((priorities > 0) & (self._items.keys[slots] != 0)))

    def _combine(self, families: np.ndarray) -> np.ndarray:
        return np.einsum("ij->i", families)  # Several times faster than `sum` on short rows.

    def total(self) -> float:
        self._settle()
        return float(self._levels[-1].sum())

    def weights(self, slots: np.ndarray) -> np.ndarray | None:
        return self._levels[0][slots] if self.total() else None

    def pick(self, count: int) -> np.ndarray:
        if not self.total():
            return super().pick(count)
        # A fresh number at each level, so that no rounding error can lead to an item of weight 0.
        shares, top = self._random.random((len(self._levels), count)), self._levels[-1].cumsum()
        nodes = top.searchsorted(shares[0] * top[-1], side="right")
        for families, share in zip(self._families[::-1], shares[1:], strict=True):
            sums = families.take(nodes, 0).cumsum(1)
            nodes = nodes * _FAN_OUT + (sums > (share * sums[:, -1])[:, None]).argmax(1)
        return nodes


class Heap(_Tree):
    """Among equal priorities the one set longest ago wins. NumPy orders complex numbers in just that way."""

    is_ordered = True

    def __init__(self, items: Items, random: np.random.Generator, sign: int) -> None:
        super().__init__(items, random, complex(np.inf), _FAN_OUT)
        self._sign, self._clock = sign, 0

    def changed(self, slots: np.ndarray) -> None:
        times, self._clock = self._clock + np.arange(len(slots)), self._clock + len(slots)
        ranks = self._sign * self._items.priorities[slots] + 1j * times
        self._set(slots, np.where(self._items.keys[slots] != 0, ranks, np.inf))

    def _combine(self, families: np.ndarray) -> np.ndarray:
        return families.min(1)

    def pick(self, count: int) -> np.ndarray:
        self._settle()
        nodes = np.arange(len(self._levels[-1]))
        for depth, level in enumerate(self._levels[::-1]):  # The best leaves lie under the best nodes.
            nodes = (nodes[:, None] * _FAN_OUT + np.arange(_FAN_OUT)).ravel() if depth else nodes
            nodes = nodes[level[nodes].argsort()[:count]]
            nodes = nodes[np.isfinite(level[nodes])]
        return nodes


def make_selector(description: str, items: Items, random: np.random.Generator) -> Selector:
    name, arguments = parse_selector(description)
    if name in ("Fifo", "Lifo"):
        return ByAge(items, random, newest_first=name == "Lifo")
    if name in ("MinHeap", "MaxHeap"):
        return Heap(items, random, 1 if name == "MinHeap" else -1)
    return Prioritized(items, random, *arguments) if name == "Prioritized" else Selector(items, random)
