"""Writes status.json and replay.csv, from which the progress bar and `acmekit status` follow a run."""

import collections
import time
from collections.abc import Callable, Sequence

from acmekit import replay
from acmekit.runs import RunDirectory
from acmekit.runs.status import ActorStatus, Status
from acmekit.training.tracking.counters import Counters
from acmekit.training.tracking.metrics_logger import MetricsLogger
from acmekit.training.tracking.phase_timer import PhaseTimer
from acmekit.types import Counts

_RECENT_SECONDS = 10.0


class StatusWriter:
    """Gathers a run's figures from its parts. `actor_statuses` describes the actors in other processes."""

    def __init__(
        self,
        directory: RunDirectory,
        counters: Counters,
        metrics: MetricsLogger,
        phases: PhaseTimer,
        actor_statuses: Callable[[], dict[str, ActorStatus]],
    ) -> None:
        self._directory = directory
        self._counters = counters
        self._metrics = metrics
        self._phases = phases
        self._actor_statuses = actor_statuses
        self._tables: dict[str, dict[str, int]] = {}
        self._limiters: dict[str, dict[str, float]] = {}
        self._history: collections.deque[tuple[float, Counts]] = collections.deque()

    def note_tables(self, tables: Sequence[replay.TableInfo]) -> None:
        """Takes these figures for the following statuses, and logs the counts if they have changed."""
        counts = {table.name: table.counts() for table in tables}
        if counts != self._tables:
            row = {}
            for name, figures in counts.items():
                row.update({f"{name}/{figure}": value for figure, value in figures.items()})
            self._metrics.write("replay", row)
        self._tables = counts
        self._limiters = {table.name: _limiter_figures(table) for table in tables}

    def write(self, finished: bool = False, stopped_early: bool = False) -> None:
        """Writes the waiting metrics, and then the status. Only a launch's last status says how it ended."""
        counters = self._counters
        recent_steps, recent_updates = self._recent_rates()
        self._metrics.flush()
        status = Status(
            actor_steps=counters.actor_steps,
            learner_steps=counters.learner_steps,
            train_seconds=round(counters.seconds, 3),
            eval_return=counters.eval_return,
            eval_return_sampled=counters.eval_return_sampled,
            eval_episodes_cut_off=counters.eval_episodes_cut_off,
            steps_per_second=_rate(counters.actor_steps, counters.seconds),
            episode_return=self._metrics.recent_return(),
            time=time.time(),
            tables=self._tables,
            limiters=self._limiters,
            finished=finished,
            stopped_early=stopped_early,
            doing=self._phases.phase,
            seconds_spent=self._phases.seconds_spent(),
            recent_steps_per_second=recent_steps,
            recent_updates_per_second=recent_updates,
            actors=self._actor_statuses(),
            on_policy=counters.on_policy,
        )
        status.write(self._directory)

    def _recent_rates(self) -> tuple[float, float]:
        now, counts = time.monotonic(), self._counters.counts()
        self._history.append((now, counts))
        while len(self._history) > 2 and now - self._history[1][0] > _RECENT_SECONDS:
            self._history.popleft()
        then, earlier = self._history[0]
        steps = counts.actor_steps - earlier.actor_steps
        updates = counts.learner_steps - earlier.learner_steps
        return _rate(steps, now - then), _rate(updates, now - then)


def _rate(count: int, seconds: float) -> float:
    return round(count / max(seconds, 1e-9), 1)


def _limiter_figures(table: replay.TableInfo) -> dict[str, float]:
    figures = {
        "min_size": table.min_size,
        "max_size": table.max_size,
        "inserts_waited": table.inserts_waited,
        "samples_waited": table.samples_waited,
    }
    if table.has_ratio:
        figures["samples_per_insert"] = table.samples_per_insert
    return figures
