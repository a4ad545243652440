"""Which slots of a table's arrays hold an item, and under which key."""

import numpy as np


class Items:
    """The slot, key and priority of each of a table's items. A slot is a row of the table's arrays.

    A key holds the item's serial number in its high bits and its slot in the low ones. So keys sort by age, and the
    slot of a key needs no look-up.

    Attributes:
        capacity: The number of slots.
        size: The number of items.
        keys: `[capacity]`, the key of the item in each slot. 0 marks a free slot.
        priorities: `[capacity]`, the priority of the item in each slot, or 0 in a free one.
        slots: `[capacity]`, a list of slots. The first `size` hold items, and freed ones follow.
        ever_used: How many slots have held an item. They are the lowest, and `slots` is filled in only this far.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = self.ever_used = 0
        self.keys = np.zeros(capacity, np.int64)
        self.priorities = np.zeros(capacity)
        self.slots = np.zeros(capacity, np.intp)
        self._positions = np.zeros(capacity, np.intp)
        """Where each occupied slot is in `slots`."""
        self._slot_bits = capacity.bit_length()
        self._next_serial = 1

    def slots_of(self, keys: np.ndarray) -> np.ndarray:
        """The slot that each key names, whether or not its item is still there."""
        return keys & ((1 << self._slot_bits) - 1)

    def holds(self, keys: np.ndarray) -> np.ndarray:
        """For each key, whether its item is still in the table."""
        stored_keys = self.keys.take(self.slots_of(keys), mode="clip")
        return (stored_keys == keys) & (keys != 0)

    def add(self, priorities: np.ndarray) -> np.ndarray:
        """Records a new item for each priority, and returns their slots. The caller must have made room for them."""
        end = self.size + len(priorities)
        positions = np.arange(self.size, end)
        if end > self.ever_used:
            self.slots[self.ever_used : end] = positions[self.ever_used - self.size :]
            self.ever_used = end
        slots = self.slots[positions]
        self._positions[slots] = positions
        self.priorities[slots] = priorities
        serials = positions + (self._next_serial - self.size)
        self.keys[slots] = (serials << self._slot_bits) | slots
        self._next_serial += len(slots)
        self.size = end
        return slots

    def remove(self, slots: np.ndarray) -> None:
        """Frees these slots, which must be distinct and hold items."""
        self.keys[slots] = 0
        self.priorities[slots] = 0
        self.size -= len(slots)
        # The occupied slots must stay at the front of the list, so those now past its end move into the holes.
        positions = self._positions[slots]
        holes = positions[positions < self.size]
        tail = self.slots[self.size : self.size + len(slots)]
        movers = tail[self.keys[tail] != 0]
        self.slots[holes] = movers
        self._positions[movers] = holes
        tail[:] = slots
