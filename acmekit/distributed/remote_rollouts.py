"""On-policy experience from actors in other processes."""

import time

from acmekit.distributed.variables import VariableServer
from acmekit.replay.on_policy import FreshClient
from acmekit.runs import status
from acmekit.training import pacing
from acmekit.training.on_policy import Rollouts
from acmekit.training.trainer import Trainer
from acmekit.training.weights import RolloutRequest

_WAIT_SECONDS = 0.02
_LAST_DATA_SECONDS = 0.5
_LEAST_PATIENCE_SECONDS = 10.0


class RemoteRollouts:
    """Sends the weights for each rollout, and sends them again when its items stop coming.

    Actors that are still at work ignore the second message. The others write another share, which stands in for that of
    an actor that is gone.
    """

    def __init__(self, trainer: Trainer, client: FreshClient, variables: VariableServer) -> None:
        self._trainer = trainer
        self._client = client
        self._variables = variables
        self._rollouts = Rollouts(trainer, client, self._ask)
        self._asked_at = 0.0
        self._sent_at = 0.0
        self._latest_item_at = 0.0

    def _ask(self, request: RolloutRequest) -> None:
        self._variables.request = request
        self._variables.publish()
        self._asked_at = self._latest_item_at = self._sent_at = time.monotonic()

    def state(self) -> pacing.State:
        """A rollout that the run's last step leaves incomplete is not learned from."""
        counters = self._trainer.counters
        if counters.stopped_early:
            return pacing.State(stopped_early=True)
        if counters.has_all_steps and self._rollouts.is_open:
            self._rollouts.wait(_LAST_DATA_SECONDS)
        has_data = self._rollouts.has_data()
        if counters.has_all_steps and self._rollouts.is_open:
            return pacing.State(has_all_steps=True)
        return pacing.State(is_update_due=True, has_data=has_data)

    def wait(self, state: pacing.State) -> None:
        """Waits a moment for items."""
        self._trainer.phases.enter(status.WAITING)
        before = self._client.collected
        self._rollouts.wait(_WAIT_SECONDS)
        now = time.monotonic()
        if self._client.collected != before:
            self._latest_item_at = now
        patience = max(_LEAST_PATIENCE_SECONDS, self._latest_item_at - self._asked_at)
        if self._rollouts.is_open and now > max(self._latest_item_at, self._sent_at) + patience:
            self._variables.publish()
            self._sent_at = now

    def act(self) -> None:
        """Nothing: the actors step when they are sent weights."""

    def note_update(self) -> None:
        """Nothing: the dataset says when it needs more."""

    def discard(self, state: pacing.State) -> None:
        """Nothing: no insert waits in this process."""
