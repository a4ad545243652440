"""Periodic work. A hook is called after every turn of the training loop, and does its work only when that is due."""

import logging
import math
import time
from collections.abc import Callable

from acmekit.runs.options import RunOptions
from acmekit.system.stopping import Stop
from acmekit.system.timers import Interval, StepInterval
from acmekit.training.rollout import RolloutWorker
from acmekit.training.tracking.counters import Counters

_log = logging.getLogger(__name__)

_STATUS_SECONDS = 0.5

Hook = Callable[[], None]


class Heartbeat:
    """Writes the status twice a second, and raises `Stopped` on a request to stop or after `max_hours`.

    Unlike the other hooks, it is safe to call in the middle of other work.
    """

    def __init__(self, write_status: Callable[[], None], stop: Stop, max_hours: float | None, started: float) -> None:
        self._write_status = write_status
        self._stop = stop
        self._max_hours = max_hours
        self._deadline = started + 3600 * (max_hours or math.inf)
        self._interval = Interval(_STATUS_SECONDS, starts_due=True)

    def __call__(self) -> None:
        if self._interval.is_due():
            self._write_status()
            if time.monotonic() >= self._deadline and not self._stop:
                _log.info(f"stopping, as --max-hours ({self._max_hours:g}) has passed")
                self._stop.request()
        self._stop.check()


class CheckpointHook:
    """Saves after every so many minutes of training. The time that saving takes does not count."""

    def __init__(self, save: Callable[[], None], minutes: float, started: float) -> None:
        self._save = save
        self._seconds = 60 * minutes
        self._due_at = started + self._seconds

    def __call__(self) -> None:
        if time.monotonic() >= self._due_at:
            self._save()
            self._due_at = time.monotonic() + self._seconds


class StepHook:
    """Does something at each multiple of `every` steps, except at the end, which has its own. With 0, never."""

    def __init__(self, work: Callable[[], None], counters: Counters, every: int) -> None:
        self._work = work
        self._counters = counters
        self._interval = StepInterval(every, counters.position)

    def __call__(self) -> None:
        if self._interval.is_due(self._counters.position) and not self._counters.has_all_steps:
            self._work()


class BetweenEpisodes:
    """Holds an evaluation back until the training episode has ended, for a simulator that can exist only once.

    An episode that goes on for another `eval_every` or `eval_max_steps` steps is cut short, as by a time limit.
    """

    def __init__(
        self, evaluate: Callable[[], None], rollout: RolloutWorker, counters: Counters, options: RunOptions
    ) -> None:
        self._evaluate = evaluate
        self._rollout = rollout
        self._counters = counters
        self._patience = min(options.eval_max_steps, options.eval_every)
        self._requested_at: int | None = None

    def request(self) -> None:
        """Asks for an evaluation."""
        if self._requested_at is None:
            self._requested_at = self._counters.actor_steps

    def __call__(self) -> None:
        if self._requested_at is None or self._counters.has_all_steps:
            return
        has_waited_enough = self._counters.actor_steps - self._requested_at >= self._patience
        if has_waited_enough or self._rollout.is_between_episodes():
            self._requested_at = None
            self._rollout.abandon_episodes()
            self._evaluate()
