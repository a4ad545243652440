"""Calls the user's callbacks."""

import functools
import logging
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from acmekit.system.logs import warn_once
from acmekit.training.run_state import Callback, RunState, asks_to_finish
from acmekit.training.tracking.counters import Counters
from acmekit.training.tracking.metrics_logger import MetricsLogger
from acmekit.training.weights import HeldVariables
from acmekit.types import Counts

_log = logging.getLogger(__name__)


class Callbacks:
    """Shows the run to each callback, and finishes it early if one asks for that."""

    def __init__(self, callbacks: Sequence[Callback], counters: Counters, metrics: MetricsLogger) -> None:
        self._callbacks = callbacks
        self._counters = counters
        self._metrics = metrics
        self._called_at: int | None = None

    def is_waiting(self) -> bool:
        """Whether there are callbacks that have not seen the current step."""
        return bool(self._callbacks) and self._called_at != self._counters.position

    def call(self, weights: HeldVariables, evaluation: dict[str, float] | None = None) -> None:
        """Calls every callback, with these weights and, if they have just been evaluated, that row."""
        if not self._callbacks:
            return
        counts = weights.taken_at
        self._called_at = counts.position(self._counters.is_offline)
        state = RunState(
            step=self._called_at,
            actor_steps=counts.actor_steps,
            learner_steps=counts.learner_steps,
            metrics=self._metrics.latest_values(),
            evaluation=evaluation,
            params=jax.tree.map(np.array, weights.policy),
            log=functools.partial(self._write, counts),
        )
        answers = [callback(state) for callback in self._callbacks]
        if any(map(asks_to_finish, answers)) and not self._counters.has_all_steps:
            self._counters.stopped_early = True
            _log.info("finishing early, as a callback returned True")

    def _write(self, counts: Counts, values: Mapping[str, object]) -> None:
        """Logs a callback's row. An array is logged as its mean, as a loss's metric is."""
        row = {}
        for name, value in values.items():
            array = np.asarray(value)
            if array.dtype.kind in "biuf" and array.size:
                row[name] = float(array.mean(dtype=float))
            else:
                warn_once(_log, "a callback's %s is not logged, as it is no number or array of numbers", name)
        self._metrics.write("callbacks", row, counts)
