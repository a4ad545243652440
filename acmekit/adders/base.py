"""The base classes of the adders."""

import abc
from collections.abc import Callable

import dm_env
import numpy as np
from acme import adders

from acmekit import replay
from acmekit.adders.history import Events, History, not_started
from acmekit.items import ItemKind, SequenceKind, TransitionKind, Windows
from acmekit.types import BatchStep, Nest, batch_of_one

_DESTINATION = ("table", "more_tables", "priority_fn")


class BatchAdder(adders.Adder):
    """An Acme adder whose methods are the batch-of-one case of `add_first_batch` and `add_batch`."""

    item_kind: ItemKind | None = None
    """The description of what it writes. None in an adder that builds its own items."""
    batched = True
    """Whether one adder serves all of an actor's environments, through those two. Otherwise each gets its own."""
    writes_in_chunks = True
    """Whether a run may have it hold finished items, and give those of several steps to one call of `write`."""

    def __init__(self, client: replay.ReplayClient, table: str) -> None:
        self.client = replay.as_client(client)
        self.table = table
        self.more_tables: list[str] = []
        """Further tables that are given the same items."""
        self.priority_fn: Callable[[Nest], np.ndarray] | None = None
        """Gives each of a batch of items its first priority. Without one, items get the highest so far."""

    @abc.abstractmethod
    def add_first_batch(self, observation: Nest, first: np.ndarray) -> None:
        """Starts an episode in the environments where `first` is true."""

    @abc.abstractmethod
    def add_batch(self, action: Nest, step: BatchStep, extras: Nest = ()) -> None:
        """Records each environment's action, the extras that went with it, and what followed."""

    @abc.abstractmethod
    def reset(self) -> None:
        """Writes the steps that it still holds, as if a time limit had ended every episode."""

    def add_first(self, timestep: dm_env.TimeStep) -> None:
        self.add_first_batch(batch_of_one(timestep.observation), np.array([True]))

    def add(self, action: Nest, next_timestep: dm_env.TimeStep, extras: Nest = ()) -> None:
        self.add_batch(batch_of_one(action), BatchStep.of_one(next_timestep), batch_of_one(extras))

    def write(self, items: Nest) -> None:
        """Inserts a batch of finished items. Override it to change them."""
        priorities = self.priority_fn(items) if self.priority_fn else None
        for table in (self.table, *self.more_tables):
            self.client.add_batch(table, items, priorities)


class WindowAdder(BatchAdder):
    """An adder whose items are windows onto the recent steps, which it can cut for many steps at once.

    Args:
        client: The connection to replay.
        table: The name of the table to write to.
        item_kind: Builds the items from the windows.
    """

    item_kind: TransitionKind | SequenceKind
    _step_history: History | None = None

    def __init__(self, client: replay.ReplayClient, table: str, item_kind: TransitionKind | SequenceKind) -> None:
        super().__init__(client, table)
        self.item_kind = item_kind
        self._holds_items = False

    def __setattr__(self, name: str, value: object) -> None:
        if name in _DESTINATION:  # Finished items go where they would have gone had they been written at once.
            self.write_held()
        super().__setattr__(name, value)

    def write_in_chunks(self) -> bool:
        """From now on, keeps finished items until `write_held` or `reset` is called, or it has no more room.

        Returns:
            Whether it will, which is up to `writes_in_chunks`.
        """
        self._holds_items = self.writes_in_chunks
        return self._holds_items

    @property
    def held_items(self) -> int:
        """The most items that `write_held` could write, unless an episode has been abandoned."""
        return self._most_items(self._step_history) if self._step_history else 0

    def write_held(self) -> None:
        """Writes the items that the steps so far complete."""
        history = self._step_history
        if history is None or not history.calls:
            return
        windows = self._completed_windows(history, history.take_events())
        if windows is not None:
            self.write(self.item_kind.make(history.stored_steps(), windows))

    def add_first_batch(self, observation: Nest, first: np.ndarray) -> None:
        if self._step_history is None or len(first) != self._step_history.size:
            self.reset()
            self._step_history = History(observation, len(first), self.item_kind.span)
        self._step_history.add_first(observation, first)
        if self._step_history.is_full or not self._holds_items:
            self.write_held()

    def add_batch(self, action: Nest, step: BatchStep, extras: Nest = ()) -> None:
        history = self._step_history
        if history is None:
            raise not_started()
        history.add_step(action, step, extras, self.item_kind.boundaries(step))
        if history.is_full or (not self._holds_items and self._most_items(history)):
            self.write_held()

    def reset(self) -> None:
        if self._step_history:
            self._step_history.abandon()
            self.write_held()
        self.client.flush()

    @abc.abstractmethod
    def _most_items(self, history: History) -> int:
        """An upper bound on the items that the held steps complete."""

    @abc.abstractmethod
    def _completed_windows(self, history: History, events: Events) -> Windows | None:
        """The windows that these events complete, or None if there are none."""
