"""What the adders share."""

import abc
from collections.abc import Callable

import dm_env
import jax
import numpy as np
from acme import adders

from acmekit import replay
from acmekit.errors import UsageError
from acmekit.trees import named_leaves
from acmekit.types import BatchStep, Nest, batch_of_one


class BatchAdder(adders.Adder):
    """An Acme adder whose methods are the batch-of-one case of `add_first_batch` and `add_batch`."""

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
        """Starts an episode in a single environment."""
        self.add_first_batch(batch_of_one(timestep.observation), np.array([True]))

    def add(self, action: Nest, next_timestep: dm_env.TimeStep, extras: Nest = ()) -> None:
        """Records a single environment's action, the extras that went with it, and what followed."""
        self.add_batch(batch_of_one(action), BatchStep.of_one(next_timestep), batch_of_one(extras))

    def write(self, items: Nest) -> None:
        """Inserts a batch of finished items. Override it to change them."""
        priorities = self.priority_fn(items) if self.priority_fn else None
        for table in (self.table, *self.more_tables):
            self.client.add_batch(table, items, priorities)


class Rows:
    """A nest of `[environment, time, ...]` arrays, laid out by the first value that it is given."""

    def __init__(self, name: str, example: Nest, length: int) -> None:
        self._name = name
        self._names = list(named_leaves(example))
        leaves, self._structure = jax.tree.flatten(example)
        self.leaves = [np.zeros((len(leaf), length, *leaf.shape[1:]), leaf.dtype) for leaf in map(np.asarray, leaves)]

    def put(self, environments: np.ndarray, times: np.ndarray | int, value: Nest) -> None:
        """Copies these environments' rows of `value` to the given times."""
        leaves, structure = jax.tree_util.tree_flatten(value)
        if structure != self._structure:
            raise UsageError(f"the {self._name} had the fields {self._names}, and now has {list(named_leaves(value))}.")
        for stored, leaf in zip(self.leaves, leaves, strict=True):
            stored[environments, times] = leaf if len(environments) == len(stored) else np.take(leaf, environments, 0)

    def get(self, environments: np.ndarray, times: np.ndarray | int | None = None) -> Nest:
        """A copy of these environments' rows at the given times, or at all times."""
        rows = [leaf.take(environments, 0) if times is None else leaf[environments, times] for leaf in self.leaves]
        return self._structure.unflatten(rows)


def require_started(started: bool) -> None:
    """Refuses a step that no `add_first` came before."""
    if not started:
        raise UsageError("the adder was given a step before its episode's first.\nCall add_first before add.")
