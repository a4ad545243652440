"""Carries weights from the learner to the actors and the evaluator."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import acme

from acmekit.distributed import control
from acmekit.distributed.control import ControlPlane
from acmekit.envs.running_statistics import Statistics
from acmekit.errors import UsageError
from acmekit.runs.options import RunOptions
from acmekit.training.trainer import Trainer
from acmekit.training.weights import HeldVariables, RolloutRequest
from acmekit.types import Counts, Nest

_LOCKSTEP_SECONDS = 0.002


class VariableServer:
    """The learner's end. It publishes the weights after every `period` updates, at most 50 times a second.

    `limited`, given what is awaited, makes a block whose wait has a limit.
    """

    def __init__(
        self,
        plane: ControlPlane,
        trainer: Trainer,
        options: RunOptions,
        period: int,
        limited: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        self.request: RolloutRequest | None = None
        """In an on-policy run, what goes with the weights."""
        self._plane = plane
        self._trainer = trainer
        self._period = period
        self._limited = limited
        self._lockstep_actors = options.num_actors if options.lockstep else 0
        self._pause = 0.0 if options.lockstep else control.weights_pause(options.num_actors)
        self._version = 0
        self._not_before = 0.0

    def publish(self) -> None:
        """Sends the current weights. In lockstep, it waits until each actor has read those before."""
        weights = self._trainer.learner.current_weights()
        weights.request = self.request
        self._plane.send(control.VARIABLES, weights)
        for actor in range(self._lockstep_actors):
            awaited = f"actor {actor} to read its weights (--lockstep)"
            self._trainer.phases.enter(f"waiting for {awaited}")
            with self._limited(awaited):
                self._plane.send(control.lockstep_channel(actor), weights)
        self._version = weights.taken_at.learner_steps
        self._not_before = time.monotonic() + self._pause

    def publish_if_due(self) -> None:
        """A hook. It sends nothing once the run has all its steps, when no actor is left to read it."""
        counters = self._trainer.counters
        is_stale = counters.learner_steps >= self._version + self._period
        if is_stale and time.monotonic() >= self._not_before and not counters.has_all_steps:
            self.publish()

    def request_evaluation(self) -> None:
        """Hands the current weights to the evaluator."""
        self._plane.send(control.EVALUATION, self._trainer.learner.current_weights())


class VariableClient(acme.VariableSource):
    """An actor's end: a variable source that answers at once, from the weights that another thread has given it.

    Args:
        options: The run's options.
        index: The actor's number.
        run_steps: Estimates the environment steps of the whole run.
    """

    def __init__(self, options: RunOptions, index: int, run_steps: Callable[[], int]) -> None:
        self.version = 0
        """The learner's updates behind the weights."""
        self.versions_read = 0
        self.latest: HeldVariables | None = None
        """The message that brought the weights."""
        self.normalisers: Statistics = []
        """The statistics that came with the weights."""
        self.channel = control.lockstep_channel(index) if options.lockstep else control.VARIABLES
        """Where its weights come from."""
        self._is_lockstep = options.lockstep
        self._index = index
        self._run_steps = run_steps
        self._policy: Nest = None
        self._is_unread = False
        self._taken_at = 0.0
        self._lock = threading.Lock()

    def has_weights(self) -> bool:
        """Whether the first weights have arrived."""
        return self._policy is not None

    def get_variables(self, names: Sequence[str]) -> list[Nest]:
        """The newest weights that were fetched, whatever the name."""
        with self._lock:
            if self._is_unread:
                self.versions_read += 1
                self._is_unread = False
            return [self._policy] * max(1, len(names))

    def counts(self) -> Counts:
        """The whole run's environment steps, and the updates behind the weights."""
        return Counts(self._run_steps(), self.version)

    def join(self, plane: ControlPlane) -> None:
        """In lockstep, takes the current version if the actor that this one replaces has taken it from the queue."""
        if not self._is_lockstep:
            return
        queue = plane.traffic().get(self.channel.name)
        if queue is None:
            raise UsageError(f"this lockstep run has no actor {self._index}.\nGive an --index below its --num-actors.")
        if queue.received and not queue.held:
            self.take(plane.receive(control.VARIABLES))

    def seconds_until_wanted(self, keep_seconds: float) -> float:
        """How long to leave new weights with the server, if each version is kept this long. In lockstep, until read."""
        if self._is_lockstep:
            return _LOCKSTEP_SECONDS if self._is_unread else 0.0
        if keep_seconds <= control.SHORTEST_WEIGHTS_PAUSE:
            return 0.0
        return max(0.0, self._taken_at + keep_seconds - time.monotonic())

    def take(self, weights: HeldVariables) -> None:
        """Holds these weights from now on."""
        with self._lock:
            self.latest = weights
            self.normalisers = weights.normalisers
            self._policy = weights.policy
            self.version = weights.taken_at.learner_steps
            self._is_unread = True
        self._taken_at = time.monotonic()


def poll_seconds(options: RunOptions) -> float:
    """How often an actor asks Reverb for news: as often as there may be new weights."""
    return _LOCKSTEP_SECONDS if options.lockstep else control.weights_pause(options.num_actors)
