"""The learner's dealings with the other nodes: it takes in their reports, and tells them how far the run is."""

import collections
import time

from acmekit import replay
from acmekit.distributed import control
from acmekit.distributed.actor_states import ActorStates
from acmekit.distributed.control import ControlPlane
from acmekit.distributed.messages import ActorReport, RunStatus
from acmekit.distributed.variables import VariableServer
from acmekit.errors import RunError
from acmekit.runs.identity import Identity
from acmekit.system.timers import Interval, Patience
from acmekit.training.trainer import Trainer

_EXCHANGE_SECONDS = 0.1
_ACTOR_ROW_SECONDS = 1.0
_MESSAGES_PER_SECOND = 20
_LONGEST_PAUSE_SECONDS = 2.0
_LAST_PAUSES = 4


class Exchange:
    """A hook that runs ten times a second, until it has told the actors that the run has all its steps.

    It ends the run if no actor has reported for `patience` seconds.
    """

    def __init__(
        self,
        plane: ControlPlane,
        trainer: Trainer,
        client: replay.ReplayClient,
        identity: Identity,
        actors: ActorStates,
        variables: VariableServer,
        patience: float,
    ) -> None:
        self._plane = plane
        self._trainer = trainer
        self._client = client
        self._identity = identity
        self._actors = actors
        self._variables = variables
        self._interval = Interval(_EXCHANGE_SECONDS, starts_due=True)
        self._patience = Patience(patience)
        self._sent_at = 0.0
        self._last_status: RunStatus | None = None
        self._row_intervals = collections.defaultdict[int, Interval](
            lambda: Interval(_ACTOR_ROW_SECONDS, starts_due=True)
        )
        self._has_sent_the_end = False

    def __call__(self) -> None:
        counters = self._trainer.counters
        if self._has_sent_the_end or not (self._interval.is_due() or counters.has_all_steps):
            return
        traffic = self._plane.traffic()
        if not traffic[control.VARIABLES.name].held:  # Replay has started again at the same address.
            self._variables.publish()
        if waiting := traffic[control.REPORTS.name].held:
            for report in self._plane.receive_many(control.REPORTS, waiting):
                if isinstance(report, ActorReport):
                    self._hear_actor(report)
                else:
                    self._trainer.scores.record(report.result, report.weights)
        if self._patience.is_over() and not counters.has_all_steps:
            raise RunError(
                f"no actor has been heard from for {self._patience.seconds:g} s.\n"
                "Check that the actors can start, or raise --connect-seconds."
            )
        self._actors.forget_the_departed()
        is_urgent = counters.has_all_steps or not traffic[control.STATUS.name].held
        is_due = time.monotonic() >= self._sent_at + self._pause() - _EXCHANGE_SECONDS
        if is_urgent or (is_due and self._status() != self._last_status):
            self.send_status()

    def _hear_actor(self, report: ActorReport) -> None:
        counters, metrics = self._trainer.counters, self._trainer.metrics
        self._actors.hear(report)
        self._patience.renew()
        counters.actor_steps += report.new_steps
        if report.normalisers:
            counters.normalisers = report.normalisers.copy
        for episode in report.episodes:
            metrics.write_episode(episode | {"actor": report.actor})
        if report.new_steps and self._row_intervals[report.actor].is_due():
            row = {
                "actor": report.actor,
                "steps": report.steps,
                "versions_read": report.versions_read,
                "policy_lag": max(0, counters.learner_steps - report.version),
            }
            metrics.write("actors", row)

    def _pause(self) -> float:
        """The time between statuses, and between an actor's reports. Both are dear when there are many actors."""
        counters, actors = self._trainer.counters, self._actors.expected
        usual = min(actors / _MESSAGES_PER_SECOND, _LONGEST_PAUSE_SECONDS)
        seconds_left = counters.seconds * (self._identity.steps / max(1, counters.actor_steps) - 1)
        if seconds_left < _LAST_PAUSES * usual:  # Now actors that have taken their share wait for each new count.
            return max(_EXCHANGE_SECONDS, control.weights_pause(actors))
        return max(_EXCHANGE_SECONDS, usual)

    def _status(self) -> RunStatus:
        counters = self._trainer.counters
        return RunStatus(
            identity=self._identity,
            actor_steps=counters.actor_steps,
            counted=self._actors.counted_steps(),
            max_priorities=dict(self._client.max_priorities),
            stopped_early=counters.stopped_early,
            pause=self._pause(),
        )

    def send_status(self) -> None:
        """Tells the actors how far the run is."""
        self._last_status = self._status()
        self._sent_at = time.monotonic()
        self._plane.send(control.STATUS, self._last_status)
        self._has_sent_the_end = self._trainer.counters.has_all_steps
