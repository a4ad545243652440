"""An actor's dealings with the learner: it reports its steps, and hears how many more the run needs."""

import math
import threading
import time
import uuid
from collections.abc import Callable, Iterable

from acmekit.distributed import control
from acmekit.distributed.control import ControlPlane
from acmekit.distributed.messages import ActorReport, RunStatus
from acmekit.envs.running_statistics import Statistics
from acmekit.runs import status
from acmekit.system.stopping import place_of_thread
from acmekit.system.timers import Stopwatch

_IDLE_REPORT_SECONDS = 1.0
_FEW_STEPS = 8
_LONGEST_FEW_STEPS_SECONDS = 0.1


class Reporter:
    """One actor's account. The thread that makes it acts, and another sets `status` and calls `report_if_due`."""

    def __init__(self, plane: ControlPlane, index: int, num_actors: int) -> None:
        self.status: RunStatus | None = None
        """The learner's latest."""
        self.normalisers: Callable[[], Statistics] = list
        """Gives the statistics of the actor's environments."""
        self._plane = plane
        self._index = index
        self._num_actors = num_actors
        self._id = uuid.uuid4().hex
        self._acting_thread = threading.get_ident()
        self._lock = threading.Lock()
        self._steps = 0
        self._turns = 0
        self._episodes: list[dict[str, float]] = []
        self._first_step_at: float | None = None
        self._reported_steps = 0
        self._reported_at = 0.0
        self._waiting_for: str | None = "waiting for the first weights"
        self._waiting = Stopwatch()

    def note_waiting(self, reason: str | None) -> None:
        """Notes why the actor is not stepping or, with None, that it is."""
        self._waiting_for = reason
        self._waiting.note(reason is not None and self._steps > 0)

    def record(self, steps: int, episodes: Iterable[dict[str, float]]) -> None:
        """Adds to the next report."""
        with self._lock:
            self._steps += steps
            self._turns += 1
            self._episodes += episodes
        if self._first_step_at is None:
            self._first_step_at = time.monotonic()

    def few_steps_seconds(self) -> float:
        """The time of eight steps, up to 0.1 s. It is 0 before the first step.

        A write or new weights cost as much as a step or more, so an actor with slow environments spaces them by this.
        """
        if self._first_step_at is None:
            return 0.0
        step_seconds = (time.monotonic() - self._first_step_at - self._waiting.seconds()) / self._turns
        return min(_FEW_STEPS * step_seconds, _LONGEST_FEW_STEPS_SECONDS)

    def _uncounted_steps(self, run: RunStatus) -> int:
        return self._steps - run.counted.get(self._id, 0)

    def run_steps(self) -> int:
        """The run's steps, supposing that the other actors have kept pace with this one since the last status."""
        run = self.status
        return run.actor_steps + self._uncounted_steps(run) * self._num_actors if run else 0

    def may_step(self, unrecorded_steps: int = 0) -> bool:
        """False once this actor has taken its share of the steps that are left, until the learner recounts."""
        run = self.status
        if run is None:
            return False
        return self._uncounted_steps(run) + unrecorded_steps < math.ceil(run.steps_left / self._num_actors)

    def run_has_all_steps(self) -> bool:
        """Whether the learner has said that it needs no more."""
        run = self.status
        return run is not None and not run.steps_left

    def seconds_to_report(self) -> float:
        """How long the next report can wait. They are rarer while the actor does not step."""
        shortest = self.status.pause if self.status else _IDLE_REPORT_SECONDS
        pause = shortest if self._steps > self._reported_steps else max(shortest, _IDLE_REPORT_SECONDS)
        return min(shortest, self._reported_at + pause - time.monotonic())

    def report_if_due(self, version: int, versions_read: int) -> None:
        """Sends a report, if it is time for one."""
        if self.seconds_to_report() <= 0:
            self._reported_at = time.monotonic()
            self._plane.send(control.REPORTS, self._take_report(version, versions_read))

    def _take_report(self, version: int, versions_read: int) -> ActorReport:
        with self._lock:
            steps, episodes = self._steps, self._episodes
            self._episodes = []
        new_steps = steps - self._reported_steps
        self._reported_steps = steps
        seconds = time.monotonic() - self._first_step_at if self._first_step_at else 0.0
        doing = self._waiting_for
        if doing is None:
            doing = status.ACTING if new_steps else status.ACTING + place_of_thread(self._acting_thread)
        return ActorReport(
            id=self._id,
            actor=self._index,
            steps=steps,
            new_steps=new_steps,
            episodes=episodes,
            version=version,
            versions_read=versions_read,
            seconds=seconds,
            waiting_share=round(min(1.0, self._waiting.seconds() / seconds), 3) if seconds else 0.0,
            doing=doing,
            normalisers=self.normalisers() if new_steps else [],
        )
