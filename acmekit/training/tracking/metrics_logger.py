"""Sends rows of metrics to the run's CSV files, to its charts and to the user's own loggers."""

import collections
import statistics
import time
from collections.abc import Mapping

from acme.utils import loggers

from acmekit import acme_compat, protocols
from acmekit.runs import Metrics
from acmekit.runs.metrics import as_number
from acmekit.runs.wandb import WandbWriter
from acmekit.system.timers import StepInterval
from acmekit.training.context import RunContext
from acmekit.training.tracking.counters import Counters
from acmekit.types import Counts

_LEARNER_ROW_SECONDS = 0.5
_ROWS = 100
_RECENT_EPISODES = 20


class MetricsLogger:
    """Stamps each row with the run's counts. When it is made, rows from beyond those counts are dropped."""

    def __init__(self, context: RunContext, counters: Counters) -> None:
        self._counters = counters
        options = context.options
        self.log_every = max(1, context.experiment.budget // _ROWS) if options.log_every is None else options.log_every
        """The steps after which a row is due, however little time has passed."""
        self._metrics = Metrics(
            context.directory.path,
            counters.actor_steps,
            counters.learner_steps,
            counters.is_offline,
            chart_every=self.log_every,
            more_charts=[WandbWriter(context.directory)] if options.wandb else [],
        )
        self._latest: dict[str, dict[str, object]] = collections.defaultdict(dict)
        self._logger_factory = context.experiment.logger_factory
        self._user_loggers: dict[str, protocols.Logger] = {}
        self._learner_loggers: list[_ThrottledLogger] = []
        self._recent_returns: collections.deque[float] = collections.deque(maxlen=_RECENT_EPISODES)

    def last_row(self, label: str) -> dict[str, str] | None:
        """The latest row that was kept from an earlier launch."""
        return self._metrics.last_row(label)

    def write(self, label: str, values: Mapping[str, object], counts: Counts | None = None) -> None:
        """Logs one row. `counts` says when its values were taken, if that was not now."""
        stamp = (counts or self._counters.counts())._asdict() | {"seconds": round(self._counters.seconds, 3)}
        row = {**stamp, **values, **stamp}  # The stamp's columns come first, and its values win.
        self._metrics.write(label, row)
        self._latest[label].update(row)
        if self._logger_factory:
            if label not in self._user_loggers:
                self._user_loggers[label] = acme_compat.make_logger(self._logger_factory, label)
            self._user_loggers[label].write(row)

    def write_episode(self, episode: Mapping[str, float], counts: Counts | None = None) -> None:
        """Logs one training episode."""
        self._recent_returns.append(episode["episode_return"])
        self.write("episodes", episode, counts)

    def latest_values(self) -> dict[str, dict[str, float]]:
        """The latest number in each column, by table, including those that the learner's loggers still hold."""
        rows = {label: dict(row) for label, row in self._latest.items()}
        for logger in self._learner_loggers:
            if logger.held:
                rows[logger.label] = {**rows.get(logger.label, {}), **logger.held}
        latest = {}
        for label, row in rows.items():
            latest[label] = {name: number for name, value in row.items() if (number := as_number(value)) is not None}
        return latest

    def recent_return(self) -> float | None:
        """The mean return of the latest training episodes, or None before the first."""
        return statistics.fmean(self._recent_returns) if self._recent_returns else None

    def make_logger(self, label: str, steps_key: str | None = None, instance: int | None = None) -> protocols.Logger:
        """The `logger_fn` that a learner is given."""
        logger = _ThrottledLogger(self, label, self._counters)
        self._learner_loggers.append(logger)
        return logger

    def release_held_rows(self) -> None:
        """Logs the learner's latest rows, which would otherwise wait for their turn."""
        for logger in self._learner_loggers:
            logger.close()

    def flush(self) -> None:
        """Writes the logged rows to their files."""
        self._metrics.flush()

    def close(self) -> None:
        """Closes the files and the user's loggers."""
        self._metrics.close()
        for logger in self._user_loggers.values():
            acme_compat.close_logger(logger)


class _ThrottledLogger(loggers.Logger):
    """Passes on a row twice a second and every `log_every` steps, and the last one.

    Each has the latest value of every metric written since the row before.
    """

    def __init__(self, metrics: MetricsLogger, label: str, counters: Counters) -> None:
        self._metrics = metrics
        self._counters = counters
        self._steps = StepInterval(metrics.log_every, counters.position)
        self.label = label
        self.held: Mapping[str, object] | None = None
        self._due_at = 0.0

    def write(self, data: Mapping[str, object]) -> None:
        """Holds a row, and passes on the one before it, whose update has been counted by now."""
        if self._steps.is_due(self._counters.position) or time.monotonic() >= self._due_at:
            self.close()
        self.held = {**(self.held or {}), **data}  # A loss with a period is missing from most rows.

    def close(self) -> None:
        """Passes on the row that is held."""
        if self.held is not None:
            self._metrics.write(self.label, self.held)
            self.held = None
            self._due_at = time.monotonic() + _LEARNER_ROW_SECONDS
