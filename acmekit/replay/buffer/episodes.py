"""Steps into chunks or episodes, and episodes into windows."""

import collections
import logging
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from acmekit.errors import UsageError
from acmekit.replay.spec import signatures
from acmekit.trees import Nest

_log = logging.getLogger(__name__)


class Windows(NamedTuple):
    """Stretches of an episode, all of one length."""

    data: Nest
    """`[window, time, ...]`, with zeros past the episode's end."""
    mask: np.ndarray
    """`[window, time]`: true on real steps."""


def num_steps(episode: Nest) -> int:
    """The length of an episode, whose leaves are `[time, ...]`."""
    return len(jax.tree.leaves(episode)[0])


def cut(episode: Nest, starts: np.ndarray, length: int) -> Windows:
    """The windows of an episode that begin at the steps in `starts`."""
    times = starts[:, None] + np.arange(length)
    mask = times < num_steps(episode)
    data = jax.tree.map(lambda leaf: leaf[np.where(mask, times, 0)], episode)
    for leaf in jax.tree.leaves(data):
        leaf[~mask] = 0
    return Windows(data, mask)


def windows(episode: Nest, length: int, period: int | None = None) -> Windows:
    """Cuts an episode into windows that cover it from its start to its end.

    Args:
        episode: A pytree with leaves `[time, ...]`.
        length: The steps in a window.
        period: The steps between the starts of two windows. By default they lie back to back.

    Returns:
        Their data, `[window, length, ...]`, and a mask that is false on the last one's padding.
    """
    period = _checked_period(length, period)
    steps_after_first_window = max(0, num_steps(episode) - length)
    starts = np.arange(0, steps_after_first_window + period, period)
    return cut(episode, starts, length)


def _checked_period(length: int, period: int | None) -> int:
    period = length if period is None else period
    if not 1 <= period <= length:
        raise UsageError(f"period must be from 1 to the length ({length}), or steps are left out, but it is {period}.")
    return period


class TrajectoryWriter:
    """Gives `add` the last `length` steps every `period` steps, or with no length each whole episode.

    No chunk crosses an episode. The last one ends on the episode's last step, overlapping more if it must.
    """

    def __init__(self, add: Callable[[Nest], None], length: int | None, period: int | None = None) -> None:
        self._add = add
        self._length = length
        self._period = _checked_period(length, period) if length else 0
        self._steps: collections.deque[Nest] = collections.deque(maxlen=length)
        self._unwritten = 0
        self.dropped = 0
        """Episodes that were shorter than one chunk."""

    def append(self, step: Nest) -> None:
        """Adds a copy of one step, which must have the fields, shapes and dtypes of the episode's earlier ones."""
        step = jax.tree.map(np.array, signatures.as_arrays(step))
        if self._steps:
            wrong = signatures.mismatches(signatures.columns(self._steps[0]), signatures.columns(step))
            if wrong:
                raise UsageError(f"this step differs from the episode's earlier ones: {wrong}.")
        self._steps.append(step)
        self._unwritten += 1
        if len(self._steps) == self._length and self._unwritten >= self._period:
            self._write()

    def end_episode(self) -> None:
        """Writes the steps that no chunk holds yet. An episode shorter than one chunk is dropped and counted."""
        if self._unwritten and self._length in (None, len(self._steps)):
            self._write()
        elif self._unwritten:
            self.dropped += 1
            if self.dropped == 1:
                _log.warning(
                    f"an episode of {len(self._steps)} steps is shorter than a chunk ({self._length}), so it is "
                    "dropped. To keep such episodes, store whole ones and read them with sample_windows."
                )
        self._steps.clear()
        self._unwritten = 0

    def _write(self) -> None:
        self._add(jax.tree.map(lambda *leaves: np.stack(leaves), *self._steps))
        self._unwritten = 0

    def __enter__(self) -> "TrajectoryWriter":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:
            self.end_episode()
