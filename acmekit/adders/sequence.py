"""Fixed-length sequences, and whole episodes."""

from collections.abc import Callable, Mapping

import jax
import numpy as np

from acmekit import replay, specs
from acmekit.adders.base import BatchAdder, Rows, require_started
from acmekit.errors import RunError, UsageError
from acmekit.types import CORE_STATE, BatchStep, Nest, Sequence


class SequenceAdder(BatchAdder):
    """An adder that writes a `Sequence` every `period` steps, and one at the end of each episode.

    No sequence crosses an episode. The extra named "core_state" is kept only for the first real step.

    Args:
        client: The connection to replay.
        length: The rows of a sequence: its steps, and the observation after them.
        period: The steps between sequences. With None, the most that leaves no step out.
        table: The name of the table to write to.
        lead: Rows of padding before an episode's first step, so that a burn-in of that length takes none of its steps.
    """

    def __init__(
        self,
        client: replay.ReplayClient,
        length: int,
        period: int | None = None,
        table: str = "priority_table",
        lead: int = 0,
    ) -> None:
        most = length - 1 - lead
        period = most if period is None else period
        if lead < 0 or most < 1:
            raise UsageError(
                f"length ({length}) must be at least lead ({lead}) + 2: a step and the observation after it."
            )
        if not 1 <= period <= most:
            raise UsageError(f"period must be from 1 to {most}, or steps would be left out, but it is {period}.")
        super().__init__(client, table)
        self._length = length
        self._period = period
        self._lead = lead
        self._running = np.zeros(0, bool)

    @classmethod
    def signature(cls, environment_spec: specs.EnvironmentSpec, extras_spec: Nest = (), length: int = 2) -> Nest:
        """The signature of a table that holds sequences of `length` rows."""

        def over_time(spec: Nest) -> Nest:
            return jax.tree.map(lambda leaf: specs.Array((length, *leaf.shape), leaf.dtype), spec)

        rows = over_time(Sequence._make([*environment_spec, specs.Array((), bool), extras_spec]))
        return replay.signature(_with_core_state(rows, lambda _: extras_spec[CORE_STATE]))

    def add_first_batch(self, observation: Nest, first: np.ndarray) -> None:
        """Starts an episode where `first` is true, after writing what is left of an abandoned one."""
        if len(first) != len(self._running):
            self.reset()
            self._observations = Rows("observation", observation, self._length)
            self._steps: Rows | None = None
            # Rows from `_start` up to `_now` are real steps, and those from `_written` on are in no sequence yet.
            self._start = np.zeros(len(first), int)
            self._written = np.zeros(len(first), int)
            self._now = np.zeros(len(first), int)
            self._running = np.zeros(len(first), bool)
        self._emit(first & self._running)
        self._start[first] = self._written[first] = self._now[first] = self._lead
        self._observations.put(np.flatnonzero(first), self._lead, observation)
        self._running |= first

    def add_batch(self, action: Nest, step: BatchStep, extras: Nest = ()) -> None:
        """Records one step of each environment, and writes the sequences that are full or whose episode has ended."""
        environments = step.valid.nonzero()[0]
        require_started(len(self._running) == len(step.valid) and self._running[environments].all())
        values = (action, step.reward, step.discount, extras)
        if self._steps is None:
            self._steps = Rows("action, reward, discount and extras", values, self._length)
        now = self._now[environments]
        self._steps.put(environments, now, values)
        self._observations.put(environments, now + 1, step.observation)
        self._now += step.valid
        self._running &= ~step.last
        full = (self._now == self._length - 1) & self._running
        self._emit(full | step.last)
        if len(environments := full.nonzero()[0]):
            self._slide(environments, self._steps)

    def _slide(self, full: np.ndarray, steps: Rows) -> None:
        """Moves these environments' rows back by one period, to make room for the next sequence."""
        leaves = self._observations.leaves
        if self._period < self._length - 1:  # Without an overlap, only the last observation is kept.
            leaves = leaves + steps.leaves
        for leaf in leaves:
            leaf[full, : -self._period] = leaf[full, self._period :]
        self._start[full] = np.maximum(0, self._start[full] - self._period)
        self._now[full] = self._written[full] = self._length - 1 - self._period

    def _emit(self, chosen: np.ndarray) -> None:
        """Writes a sequence for each chosen environment that has steps in no sequence yet."""
        environments = (chosen & (self._now > self._written)).nonzero()[0]
        if not len(environments) or self._steps is None:
            return
        start = self._start[environments]
        now = self._now[environments]
        rows = np.arange(self._length)
        self._written[environments] = now
        begun = rows >= start[:, None]
        mask = begun & (rows < now[:, None])
        observed = begun & (rows <= now[:, None])
        observation = _zeroed(self._observations.get(environments), ~observed)
        action, reward, discount, extras = _zeroed(self._steps.get(environments), ~mask)
        sequences = Sequence(observation, action, reward, discount, mask, extras)

        def at_first_step(state: Nest) -> Nest:
            return jax.tree.map(lambda leaf: leaf[np.arange(len(leaf)), start], state)

        self.write(_with_core_state(sequences, at_first_step))

    def reset(self) -> None:
        """Writes the unfinished sequences, as if a time limit had ended every episode, and flushes the client."""
        if self._running.any():
            self._emit(self._running)
            self._running[:] = False
        self.client.flush()


class EpisodeAdder(SequenceAdder):
    """An adder that writes each episode as one `Sequence`, padded to `max_length` steps and the final observation."""

    def __init__(self, client: replay.ReplayClient, max_length: int, table: str = "priority_table") -> None:
        if max_length < 1:
            raise UsageError(f"max_length must be at least 1, but it is {max_length}.")
        super().__init__(client, max_length + 1, table=table)

    @classmethod
    def signature(cls, environment_spec: specs.EnvironmentSpec, extras_spec: Nest = (), max_length: int = 1) -> Nest:
        """The signature of a table that holds episodes of up to `max_length` steps."""
        return super().signature(environment_spec, extras_spec, max_length + 1)

    def add_batch(self, action: Nest, step: BatchStep, extras: Nest = ()) -> None:
        """Records one step of each environment, and refuses an episode that outgrows `max_length`."""
        if len(self._running) and (self._running & ~step.last & (self._now + 2 == self._length)).any():
            raise RunError(
                f"an episode is longer than the adder's max_length ({self._length - 1:,}).\n"
                "Raise max_length, or give the environment a time limit."
            )
        super().add_batch(action, step, extras)


def _zeroed(nest: Nest, padding: np.ndarray) -> Nest:
    places = padding.nonzero()
    for leaf in jax.tree.leaves(nest):
        leaf[places] = 0
    return nest


def _with_core_state(sequence: Sequence, change: Callable[[Nest], Nest]) -> Sequence:
    if not (isinstance(sequence.extras, Mapping) and CORE_STATE in sequence.extras):
        return sequence
    return sequence._replace(extras={**sequence.extras, CORE_STATE: change(sequence.extras[CORE_STATE])})
