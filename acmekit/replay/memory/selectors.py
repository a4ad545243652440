"""Reverb's samplers and removers, for a batch at a time."""

import numpy as np

from acmekit.replay.memory.items import Items
from acmekit.replay.spec import Selector

# Wide, shallow trees, since each level costs a few NumPy calls whatever its width.
_FAN_OUT = 16
_TOP_WIDTH = 4096
_MAX_STALE_BATCHES = 64
# Beyond this many tries for each item, rejection sampling is slower than a descent of the tree.
_MAX_TRIES = 16


class Uniform:
    """Picks the slots of a table's items with equal probability. It is the base of the other selectors."""

    is_ordered = False
    """Whether `pick` gives distinct slots, best first, rather than random ones."""

    def __init__(self, items: Items, random: np.random.Generator) -> None:
        self._items = items
        self._random = random

    def added(self, slots: np.ndarray) -> None:
        """Takes note of new items."""
        self.changed(slots)

    def changed(self, slots: np.ndarray) -> None:
        """Takes note of items that have new priorities, or have left."""

    def pick(self, count: int) -> np.ndarray:
        """The slots of `count` items, or of all of them if an ordered selector has fewer."""
        return self._items.slots[self._random.integers(self._items.size, size=count)]

    def weights(self, slots: np.ndarray) -> np.ndarray | None:
        """These items' unnormalised probabilities, or None while every item is equally likely."""
        return None

    def total(self) -> float:
        """The sum of every item's weight."""
        return 0.0


class UniformWithoutReplacement(Uniform):
    """The uniform sampler of a table whose items leave at their first draw."""

    def pick(self, count: int) -> np.ndarray:
        size = self._items.size
        return self._items.slots[self._random.choice(size, min(count, size), replace=False)]


class ByAge(Uniform):
    """Fifo and Lifo: a log of keys, from which those that have left are dropped when they are met."""

    is_ordered = True

    def __init__(self, items: Items, random: np.random.Generator, newest_first: bool) -> None:
        super().__init__(items, random)
        self._log = np.zeros(2 * items.capacity, np.int64)
        self._start = self._end = 0
        self._newest_first = newest_first

    def added(self, slots: np.ndarray) -> None:
        """Appends the items to the log, after compacting it if it is full."""
        if self._end + len(slots) > len(self._log):
            keys = self._log[self._start : self._end]
            keys = keys[self._items.holds(keys)]
            self._log[: len(keys)] = keys
            self._start, self._end = 0, len(keys)
        self._log[self._end : self._end + len(slots)] = self._items.keys[slots]
        self._end += len(slots)

    def pick(self, count: int) -> np.ndarray:
        """The slots of the oldest or newest items. Entries of items that have left are dropped on the way."""
        log = self._log[self._start : self._end]
        if self._newest_first:
            log = log[::-1]
        span = 2 * count
        while True:
            keys = log[:span][self._items.holds(log[:span])]
            if len(keys) >= count or span >= len(log):
                break
            span *= 4
        gone = min(span, len(log)) - len(keys)
        log[gone : gone + len(keys)] = keys
        if self._newest_first:
            self._end -= gone
        else:
            self._start += gone
        return self._items.slots_of(keys[:count])


class _Tree(Uniform):
    """A tree in which each node combines its children, and `_levels[0]` has a leaf for each slot.

    The levels above the leaves are brought up to date only when they are needed.
    """

    def __init__(self, items: Items, random: np.random.Generator, empty: complex, top_width: int) -> None:
        super().__init__(items, random)
        widths = [items.capacity]
        while widths[-1] > top_width:
            widths.append(-(-widths[-1] // _FAN_OUT))
        widths = [width * _FAN_OUT for width in widths[1:]] + widths[-1:]
        self._levels = [np.full(width, empty) if empty else np.zeros(width) for width in widths]
        self._children = [level.reshape(-1, _FAN_OUT) for level in self._levels[:-1]]
        """Each level but the top, with a row for the children of each node above it."""
        self._stale_leaves: list[np.ndarray] = []

    def _set(self, slots: np.ndarray, values: np.ndarray) -> None:
        self._levels[0][slots] = values
        self._stale_leaves.append(slots)
        if len(self._stale_leaves) > _MAX_STALE_BATCHES:
            self._update_levels()

    def _update_levels(self) -> None:
        if self._stale_leaves:
            nodes = np.concatenate(self._stale_leaves)
            self._stale_leaves = []
            for children, above in zip(self._children, self._levels[1:], strict=True):
                nodes = nodes // _FAN_OUT
                above[nodes] = self._combine(children.take(nodes, 0))

    def _combine(self, children: np.ndarray) -> np.ndarray:
        raise NotImplementedError


class Prioritized(_Tree):
    """Draws items in proportion to priority^exponent: by rejection while weights are alike, else by a sum tree."""

    def __init__(self, items: Items, random: np.random.Generator, exponent: float) -> None:
        super().__init__(items, random, 0.0, _TOP_WIDTH)
        self._exponent = exponent
        self._total: float | None = None
        self._max_weight = 0.0
        """The highest weight that any item has had."""

    def changed(self, slots: np.ndarray) -> None:
        """Sets these items' weights. That of an item without priority, or of one that has left, is 0."""
        priorities = self._items.priorities[slots]
        weights = priorities**self._exponent if self._exponent else np.sign(priorities)
        self._set(slots, weights)
        self._max_weight = float(weights.max(initial=self._max_weight))
        self._total = None

    def _combine(self, children: np.ndarray) -> np.ndarray:
        return np.einsum("ij->i", children)  # Several times faster than `sum` on short rows.

    def total(self) -> float:
        if self._total is None:
            self._update_levels()
            self._total = float(self._levels[-1].sum())
        return self._total

    def weights(self, slots: np.ndarray) -> np.ndarray | None:
        return self._levels[0][slots] if self.total() else None

    def pick(self, count: int) -> np.ndarray:
        """Independent draws by weight; uniform ones while every weight is 0."""
        total = self.total()
        if not total:
            return super().pick(count)
        tries_per_item = self._items.ever_used * self._max_weight / total
        if tries_per_item <= _MAX_TRIES:
            return self._by_rejection(count, tries_per_item)
        return self._by_descent(count)

    def _by_rejection(self, count: int, tries_per_item: float) -> np.ndarray:
        """Tries slots uniformly, and keeps each with a chance in proportion to its weight."""
        tries = int((count + 3 * count**0.5) * tries_per_item)  # Nearly always enough.
        places, heights = self._random.random((2, tries))
        slots = (places * self._items.ever_used).astype(np.intp)
        kept = slots[heights * self._max_weight < self._levels[0][slots]]
        if len(kept) >= count:
            return kept[:count]
        return np.concatenate([kept, self._by_rejection(count - len(kept), tries_per_item)])

    def _by_descent(self, count: int) -> np.ndarray:
        # A fresh number at each level, so that no rounding error can lead to an item of weight 0.
        fractions = self._random.random((len(self._levels), count))
        top = self._levels[-1].cumsum()
        nodes = top.searchsorted(fractions[0] * top[-1], side="right")
        for children, fraction in zip(self._children[::-1], fractions[1:], strict=True):
            sums = children.take(nodes, 0)
            sums.cumsum(1, out=sums)
            nodes = nodes * _FAN_OUT + (sums > (fraction * sums[:, -1])[:, None]).argmax(1)
        return nodes


class Heap(_Tree):
    """Picks the lowest priorities or, with a `sign` of −1, the highest. Among equals, the one set longest ago wins.

    A rank is a complex number, the priority and then the time, since NumPy orders those in just that way.
    """

    is_ordered = True

    def __init__(self, items: Items, random: np.random.Generator, sign: int) -> None:
        super().__init__(items, random, complex(np.inf), _FAN_OUT)
        self._sign = sign
        self._clock = 0

    def changed(self, slots: np.ndarray) -> None:
        """Sets these items' ranks. That of an item that has left is infinite."""
        times = self._clock + np.arange(len(slots))
        self._clock += len(slots)
        ranks = self._sign * self._items.priorities[slots] + 1j * times
        self._set(slots, np.where(self._items.keys[slots] != 0, ranks, np.inf))

    def _combine(self, children: np.ndarray) -> np.ndarray:
        return children.min(1)

    def pick(self, count: int) -> np.ndarray:
        """The slots of the best items, best first."""
        self._update_levels()
        nodes = np.arange(len(self._levels[-1]))
        for depth, level in enumerate(self._levels[::-1]):  # The best leaves lie under the best nodes.
            if depth:
                nodes = (nodes[:, None] * _FAN_OUT + np.arange(_FAN_OUT)).ravel()
            nodes = nodes[level[nodes].argsort()[:count]]
            nodes = nodes[np.isfinite(level[nodes])]
        return nodes


def make_selector(selector: Selector, items: Items, random: np.random.Generator, draws_once: bool = False) -> Uniform:
    """The selector that a table declares, over its items. With `draws_once`, an item leaves when it is sampled."""
    if selector.kind in ("Fifo", "Lifo"):
        return ByAge(items, random, newest_first=selector.kind == "Lifo")
    if selector.kind in ("MinHeap", "MaxHeap"):
        return Heap(items, random, sign=1 if selector.kind == "MinHeap" else -1)
    if selector.exponent is not None:
        return Prioritized(items, random, selector.exponent)
    return UniformWithoutReplacement(items, random) if draws_once else Uniform(items, random)
