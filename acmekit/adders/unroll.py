"""The adder of unrolls: a fixed number of consecutive steps, whatever episodes they belong to."""

import jax
import numpy as np

from acmekit import replay, specs
from acmekit.adders.base import BatchAdder
from acmekit.adders.history import not_started
from acmekit.items import UnrollKind
from acmekit.types import BatchStep, Nest, Unroll, stack


class UnrollAdder(BatchAdder):
    """An adder that writes one `Unroll` for each environment after every `length` steps.

    All environments finish theirs on the same step, so an on-policy agent can learn from every step that was taken.

    Args:
        client: The connection to replay.
        length: The steps of an unroll.
        table: The name of the table to write to.
    """

    item_kind: UnrollKind

    def __init__(self, client: replay.ReplayClient, length: int, table: str = "priority_table") -> None:
        super().__init__(client, table)
        self.item_kind = UnrollKind(length)
        self._observation: Nest = None
        self._steps: list[Unroll] = []
        """Copies of the steps so far, each `[environment, ...]`."""

    @classmethod
    def signature(cls, environment_spec: specs.EnvironmentSpec, extras_spec: Nest = (), length: int = 1) -> Nest:
        """The signature of a table that holds unrolls of `length` steps."""
        observation, action, reward, discount = environment_spec
        flag = specs.Array((), bool)
        step = Unroll(observation, action, reward, discount, observation, flag, flag, extras_spec)
        return replay.signature(jax.tree.map(lambda leaf: specs.Array((length, *leaf.shape), leaf.dtype), step))

    def add_first_batch(self, observation: Nest, first: np.ndarray) -> None:
        """Starts an episode where `first` is true. One that is under way there ends as if by a time limit."""
        if self._observation is None:
            self._observation = jax.tree.map(np.array, observation)
            return
        if self._steps:
            self._steps[-1].last[first] = True

        def restarted(old: np.ndarray, new: np.ndarray) -> np.ndarray:
            mixed = old.copy()
            mixed[first] = new[first]
            return mixed

        self._observation = jax.tree.map(restarted, self._observation, observation)

    def add_batch(self, action: Nest, step: BatchStep, extras: Nest = ()) -> None:
        if self._observation is None:
            raise not_started()
        given = Unroll((), action, step.reward, step.discount, step.observation, step.last, step.valid, extras)
        leaves, structure = jax.tree_util.tree_flatten(given)
        copied = structure.unflatten(map(np.array, leaves))
        self._steps.append(copied._replace(observation=self._observation))
        self._observation = copied.next_observation
        if len(self._steps) == self.item_kind.length:
            self._write_unrolls()

    def reset(self) -> None:
        """Writes the unfinished unrolls with padding, and flushes the client."""
        if self._steps:
            self._steps[-1].last[:] = True
            padding = jax.tree.map(np.zeros_like, self._steps[-1])
            self._steps += [padding] * (self.item_kind.length - len(self._steps))
            self._write_unrolls()
        self._observation = None
        self.client.flush()

    def _write_unrolls(self) -> None:
        steps = stack(self._steps)
        self._steps = []
        self.write(self.item_kind.make(steps))
