"""Fixed-length sequences, and whole episodes."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from acmekit import replay, specs
from acmekit.adders.base import BatchAdder, Rows, require_started
from acmekit.errors import RunError, UsageError
from acmekit.types import CORE_STATE, BatchStep, Nest, Sequence


class SequenceAdder(BatchAdder):
    """Writes a `Sequence` of `length` rows every `period` steps, and one at the end of each episode.

    No sequence crosses an episode. An episode's first one begins with `lead` rows of padding, so that a burn-in
    of that length takes none of its steps. The extra named "core_state" is kept only for the first real step.
    """

    def __init__(
        self, client: Any, length: int, period: int | None = None, table: str = "priority_table", lead: int = 0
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
        self._length, self._period, self._lead = length, period, lead
        self._running = np.zeros(0, bool)

    @classmethod
    def signature(cls, environment_spec: specs.EnvironmentSpec, extras_spec: Nest = (), length: int = 2) -> Nest:
        def over_time(spec: Nest) -> Nest:
            return jax.tree.map(lambda leaf: specs.Array((length, *leaf.shape), leaf.dtype), spec)

        rows = over_time(Sequence._make([*environment_spec, specs.Array((), bool), extras_spec]))
        return replay.signature(_with_core_state(rows, lambda _: extras_spec[CORE_STATE]))

    def add_first_batch(self, observation: Nest, first: np.ndarray) -> None:
        if len(first) != len(self._running):
            self.reset()
            self._observations = Rows("observation", observation, self._length)
            self._steps: Rows | None = None
            # Rows from `_start` up to `_now` are real steps, and those from `_written` on are in no sequence yet.
            self._start, self._written, self._now = np.zeros((3, len(first)), int)
            self._running = np.zeros(len(first), bool)
        self._emit(first & self._running)
        self._start[first] = self._written[first] = self._now[first] = self._lead
        self._observations.put(np.flatnonzero(first), self._lead, observation)
        self._running |= first

    def add_batch(self, action: Nest, step: BatchStep, extras: Nest = ()) -> None:
        environments = step.valid.nonzero()[0]
        require_started(len(self._running) == len(step.valid) and self._running[environments].all())
        values = (action, step.reward, step.discount, extras)
        self._steps = self._steps or Rows("action, reward, discount and extras", values, self._length)
        now = self._now[environments]
        self._steps.put(environments, now, values)
        self._observations.put(environments, now + 1, step.observation)
        self._now += step.valid
        self._running &= ~step.last
        full = (self._now == self._length - 1) & self._running
        self._emit(full | step.last)
        if len(environments := full.nonzero()[0]):
            overlaps = self._period < self._length - 1  # Otherwise only the last observation is kept.
            self._slide(environments, self._observations.leaves + self._steps.leaves * overlaps)

    def _slide(self, full: np.ndarray, leaves: list[np.ndarray]) -> None:
        for leaf in leaves:
            leaf[full, : -self._period] = leaf[full, self._period :]
        self._start[full] = np.maximum(0, self._start[full] - self._period)
        self._now[full] = self._written[full] = self._length - 1 - self._period

    def _emit(self, chosen: np.ndarray) -> None:
        environments = (chosen & (self._now > self._written)).nonzero()[0]
        if not len(environments) or self._steps is None:
            return
        start, now, rows = self._start[environments], self._now[environments], np.arange(self._length)
        self._written[environments] = now
        begun = rows >= start[:, None]
        mask = begun & (rows < now[:, None])
        observation = _zeroed(self._observations.get(environments), ~(begun & (rows <= now[:, None])))
        action, reward, discount, extras = _zeroed(self._steps.get(environments), ~mask)
        sequences = Sequence(observation, action, reward, discount, mask, extras)
        self.write(
            _with_core_state(sequences, lambda state: jax.tree.map(lambda x: x[np.arange(len(x)), start], state))
        )

    def reset(self) -> None:
        if self._running.any():
            self._emit(self._running)
            self._running[:] = False
        self.client.flush()


class EpisodeAdder(SequenceAdder):
    """Writes each episode as one `Sequence`, padded to `max_length` steps and the final observation."""

    def __init__(self, client: Any, max_length: int, table: str = "priority_table") -> None:
        if max_length < 1:
            raise UsageError(f"max_length must be at least 1, but it is {max_length}.")
        super().__init__(client, max_length + 1, table=table)

    @classmethod
    def signature(cls, environment_spec: specs.EnvironmentSpec, extras_spec: Nest = (), max_length: int = 1) -> Nest:
        return super().signature(environment_spec, extras_spec, max_length + 1)

    def add_batch(self, action: Nest, step: BatchStep, extras: Nest = ()) -> None:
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


def _with_core_state(sequence: Sequence, change: Any) -> Sequence:
    if not (isinstance(sequence.extras, Mapping) and CORE_STATE in sequence.extras):
        return sequence
    return sequence._replace(extras={**sequence.extras, CORE_STATE: change(sequence.extras[CORE_STATE])})
