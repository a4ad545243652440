"""Which slots of a table's arrays hold an item, and under which key."""

import numpy as np


class Items:
    """A key is the item's serial number above its slot, so keys sort by age and need no index. 0 marks a free slot."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.size = capacity, 0
        self.keys, self.priorities = np.zeros(capacity, np.int64), np.zeros(capacity)
        self.slots = np.zeros(capacity, np.intp)
        """The first `size` hold items, and freed ones follow."""
        self._places = np.zeros(capacity, np.intp)
        self._bits, self._serial, self._ever_used = capacity.bit_length(), 1, 0

    def slots_of(self, keys: np.ndarray) -> np.ndarray:
        return keys & ((1 << self._bits) - 1)

    def holds(self, keys: np.ndarray) -> np.ndarray:
        return (self.keys.take(self.slots_of(keys), mode="clip") == keys) & (keys != 0)

    def add(self, priorities: np.ndarray) -> np.ndarray:
        """Returns the new items' slots."""
        places = np.arange(self.size, self.size + len(priorities))
        if places[-1] >= self._ever_used:
            self.slots[self._ever_used : places[-1] + 1] = places[self._ever_used - self.size :]
            self._ever_used = int(places[-1]) + 1
        slots = self.slots[places]
        self._places[slots], self.priorities[slots] = places, priorities
        self.keys[slots] = (places + (self._serial - self.size)) << self._bits | slots
        self._serial += len(slots)
        self.size += len(slots)
        return slots

    def remove(self, slots: np.ndarray) -> None:
        self.keys[slots] = 0
        self.size -= len(slots)
        holes, tail = self._places[slots], self.slots[self.size : self.size + len(slots)]
        holes, movers = holes[holes < self.size], tail[self.keys[tail] != 0]
        self.slots[holes], self._places[movers] = movers, holes
        tail[:] = slots
