"""The actor node."""

import contextlib
import math
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Sequence
from typing import Any

import acme

from acmekit.errors import UsageError, user_place
from acmekit.launch import channels
from acmekit.launch.acting import Acting
from acmekit.launch.agent import Agent
from acmekit.launch.experiment import Job
from acmekit.launch.nodes.link import Link
from acmekit.launch.stopping import Stopped
from acmekit.types import Counts, Nest

_REPORT_SECONDS = 0.1
_SILENCE_SECONDS = 1.0
_WAIT_SECONDS = 0.005


def act(job: Job, link: Link, index: int) -> None:
    client, agent = link.client(), Agent(job.experiment, job.spaces)
    with contextlib.closing(_Correspondent(job, link.client(), index, client.max_priorities)) as learner:

        def check() -> None:
            learner.check()
            link.check()

        with contextlib.suppress(_HasAllSteps):
            while not learner.has_weights():
                check()
                time.sleep(_WAIT_SECONDS)
            with contextlib.closing(Acting(job, agent, client, learner, index)) as acting:

                def wait(reason: str = "waiting to insert into replay") -> None:
                    learner.waiting_for = reason
                    check()
                    acting.loop.actor.update()  # In lockstep the learner goes on only once this version is read.

                client.on_wait = wait
                while True:
                    check()
                    learner.waiting_for = None
                    learner.record(*acting.loop.step())
                    while not acting.writing.wait(_WAIT_SECONDS):
                        wait()
                    while not learner.wants_more():
                        wait("waiting for the learner to count its steps")
                        time.sleep(_WAIT_SECONDS)


class _HasAllSteps(Exception):
    pass


class _Correspondent(acme.VariableSource):
    """Fetches weights and sends reports in a thread of its own, so that acting waits for neither."""

    def __init__(self, job: Job, client: Any, index: int, max_priorities: dict[str, float]) -> None:
        self.waiting_for: str | None = "waiting for the first weights"
        self._job, self._client, self._index, self._max_priorities = job, client, index, max_priorities
        self._id, self._acting_thread = uuid.uuid4().hex, threading.get_ident()
        self._status: dict[str, Any] = {}
        self._weights: Nest = None
        self._version = self._versions_read = self._steps = self._reported = 0
        self._is_unread, self._began = False, 0.0
        self._glances = [0, 0]
        """How often the actor was found at work, and how often waiting."""
        self._episodes: list[dict[str, float]] = []
        self._seen: dict[str, int] = {}
        self._error: BaseException | None = None
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._correspond, name="acmekit-correspondent", daemon=True)
        self._thread.start()

    def has_weights(self) -> bool:
        return self._weights is not None and bool(self._status)

    def get_variables(self, names: Sequence[str]) -> list[Nest]:
        with self._lock:
            self._versions_read += self._is_unread
            self._is_unread = False
            return [self._weights] * max(1, len(names))

    def _uncounted(self, status: dict[str, Any]) -> int:
        return self._steps - status["counted"].get(self._id, 0)

    def counts(self) -> Counts:
        """The run's steps, supposing that the other actors have kept pace with this one since the last status."""
        status = self._status
        return Counts(status["actor_steps"] + self._uncounted(status) * self._job.options.num_actors, self._version)

    def wants_more(self) -> bool:
        """False once this actor has taken its share of the steps that are left, until the learner recounts."""
        status = self._status
        left = status["settings"]["steps"] - status["actor_steps"]
        return self._uncounted(status) < math.ceil(left / self._job.options.num_actors)

    def record(self, steps: int, episodes: dict[int, dict[str, float]]) -> None:
        with self._lock:
            self._steps += steps
            self._episodes += episodes.values()

    def check(self) -> None:
        if self._status and self._status["actor_steps"] >= self._status["settings"]["steps"]:
            raise _HasAllSteps
        if self._error:
            raise self._error

    def _correspond(self) -> None:
        options, reported_at = self._job.options, 0.0
        pause = 0.002 if options.lockstep else 0.02 * max(1, options.num_actors / 8)
        try:
            while not self._closed.wait(pause):
                self._fetch(self._client.tables())
                if self._steps:
                    self._began = self._began or time.monotonic() - pause
                    self._glances[self.waiting_for is not None] += 1
                quiet = time.monotonic() - reported_at
                if quiet > (_REPORT_SECONDS if self._steps > self._reported else _SILENCE_SECONDS):
                    reported_at = time.monotonic()
                    self._report()
        except (Exception, Stopped) as error:
            self._error = error

    def _fetch(self, tables: dict[str, Any]) -> None:
        if self._is_new(tables[channels.STATUS]):
            ((_, self._status),) = channels.receive(self._client, channels.STATUS)
            self._max_priorities.update(self._status["max_priorities"])
        if not self._job.options.lockstep:
            if self._is_new(tables[channels.VARIABLES]):
                self._take(channels.VARIABLES)
            return
        queue = tables.get(channels.lockstep_queue(self._index))
        if queue is None:
            raise UsageError(f"this lockstep run has no actor {self._index}.\nGive an --index below its --num-actors.")
        if queue.size and not self._is_unread:
            self._take(queue.name)
        elif self._weights is None and queue.samples:  # The actor before this one took the current version.
            self._take(channels.VARIABLES)

    def _is_new(self, table: Any) -> bool:
        before, self._seen[table.name] = self._seen.get(table.name), table.inserts
        return table.size > 0 and table.inserts != before

    def _take(self, table: str) -> None:
        ((weights, counts),) = channels.receive(self._client, table)
        with self._lock:
            self._weights, self._version, self._is_unread = weights, counts["learner_steps"], True

    def _report(self) -> None:
        with self._lock:
            steps, episodes, self._episodes = self._steps, self._episodes, []
        is_stuck = steps == self._reported and not self.waiting_for
        place = user_place(traceback.extract_stack(sys._current_frames().get(self._acting_thread))) if is_stuck else ""
        report = {
            "id": self._id,
            "actor": self._index,
            "steps": steps,
            "new_steps": steps - self._reported,
            "episodes": episodes,
            "version": self._version,
            "versions_read": self._versions_read,
            "seconds": self._began and time.monotonic() - self._began,
            "waiting_share": round(self._glances[1] / max(1, sum(self._glances)), 3),
            "doing": self.waiting_for or f"stepping its environments{place}",
        }
        self._reported = steps
        channels.send(self._client, channels.STATISTICS, report)

    def close(self) -> None:
        self._closed.set()
        self._thread.join(1.0)
