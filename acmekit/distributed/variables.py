"""Carries weights from the learner to the actors and the evaluator."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from acmekit.distributed import control
from acmekit.distributed.control import ControlPlane
from acmekit.runs.options import RunOptions
from acmekit.training.trainer import Trainer
from acmekit.training.weights import RolloutRequest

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
