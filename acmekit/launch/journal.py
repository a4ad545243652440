"""A run's counts and scores, and the metrics and status files that show them."""

import collections
import statistics
import time
from collections.abc import Mapping
from typing import Any

from acme.utils import loggers

from acmekit import acme_compat
from acmekit.launch.experiment import Job
from acmekit.runs import Metrics
from acmekit.runs.metrics import read_rows
from acmekit.types import Counts

_LEARNER_ROW_SECONDS = 0.5


class Journal:
    """Starts from `progress`, the part of a checkpoint that `progress()` wrote."""

    def __init__(self, job: Job, progress: Mapping[str, Any], started: float) -> None:
        self.actor_steps: int = progress.get("actor_steps", 0)
        self.learner_steps: int = progress.get("learner_steps", 0)
        self.eval_return: float | None = progress.get("eval_return")
        self._job = job
        self._started = started - progress.get("train_seconds", 0.0)
        self._ended: float | None = None
        self._returns: collections.deque[float] = collections.deque(maxlen=20)
        self._metrics = Metrics(job.directory.path, self.actor_steps, self.learner_steps)
        self.last_evaluated: Counts | None = None
        """Those of the last evaluation that was kept. It may have come after the checkpoint, with the same weights."""
        for row in read_rows(job.directory.path / "metrics" / "evaluator.csv")[-1:]:
            self.last_evaluated = Counts(*(int(row[name]) for name in Counts._fields))
            self.eval_return = float(row["return_mean"]) if row.get("return_mean") else self.eval_return
        self._user_loggers: dict[str, Any] = {}
        self._learner_loggers: list[_Throttled] = []

    def counts(self) -> Counts:
        return Counts(self.actor_steps, self.learner_steps)

    @property
    def seconds(self) -> float:
        return (self._ended or time.monotonic()) - self._started

    def stop_the_clock(self) -> None:
        self._ended = self._ended or time.monotonic()

    def progress(self) -> dict[str, Any]:
        return {**self.counts()._asdict(), "train_seconds": round(self.seconds, 3), "eval_return": self.eval_return}

    def write(self, label: str, values: Mapping[str, Any], counts: Counts | None = None) -> None:
        stamp = {**(counts or self.counts())._asdict(), "seconds": round(self.seconds, 3)}
        row = {**stamp, **values, **stamp}
        self._metrics.write(label, row)
        if factory := self._job.experiment.logger_factory:
            if label not in self._user_loggers:
                self._user_loggers[label] = acme_compat.make_logger(factory, label)
            self._user_loggers[label].write(row)

    def write_episode(self, episode: Mapping[str, float]) -> None:
        self._returns.append(episode["episode_return"])
        self.write("episodes", episode)

    def logger(self, label: str, steps_key: str | None = None, instance: int | None = None) -> loggers.Logger:
        """The `logger_fn` that learners are given."""
        self._learner_loggers.append(_Throttled(self, label))
        return self._learner_loggers[-1]

    def publish(self, **more: Any) -> None:
        """Writes the waiting metrics, and status.json for the launcher and other onlookers."""
        self._metrics.flush()
        status = self.progress() | {
            "steps_per_second": round(self.actor_steps / max(self.seconds, 1e-9), 1),
            "episode_return": statistics.fmean(self._returns) if self._returns else None,
        }
        self._job.directory.write("status", status | more, durable=False)

    def flush(self) -> None:
        for logger in self._learner_loggers:
            logger.close()
        self._metrics.flush()

    def close(self) -> None:
        self._metrics.close()
        for logger in self._user_loggers.values():
            if hasattr(logger, "close"):
                logger.close()


class _Throttled(loggers.Logger):
    """Passes on two rows a second, and the last."""

    def __init__(self, journal: Journal, label: str) -> None:
        self._journal, self._label = journal, label
        self._held: Mapping[str, Any] | None = None
        self._due = 0.0

    def write(self, data: Mapping[str, Any]) -> None:
        if time.monotonic() >= self._due:  # The row before this one, whose step the journal has counted by now.
            self.close()
        self._held = data

    def close(self) -> None:
        if self._held is not None:
            self._journal.write(self._label, self._held)
            self._held, self._due = None, time.monotonic() + _LEARNER_ROW_SECONDS
