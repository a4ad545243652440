"""On-policy experience from actors in other processes."""

import logging
import time

from acmekit.distributed.actor_states import ActorStates
from acmekit.distributed.variables import VariableServer
from acmekit.replay.on_policy import FreshClient
from acmekit.runs import status
from acmekit.system.timers import Interval
from acmekit.training import pacing
from acmekit.training.on_policy import Rollouts
from acmekit.training.trainer import Trainer
from acmekit.training.weights import RolloutRequest

_log = logging.getLogger(__name__)

_WAIT_SECONDS = 0.02
_LAST_DATA_SECONDS = 0.5
_LEAST_PATIENCE_SECONDS = 10.0
_RECENT_REPORT_SECONDS = 5.0
_WARNING_SECONDS = 60.0


class RemoteRollouts:
    """Sends the weights for each rollout, and shares its items out among the actors.

    When the items stop coming, the idle actors are asked for the rest. The others count as absent, and get no share of
    any rollout until they report that they are idle too.
    """

    def __init__(self, trainer: Trainer, client: FreshClient, variables: VariableServer, actors: ActorStates) -> None:
        self._trainer = trainer
        self._client = client
        self._variables = variables
        self._actors = actors
        self._rollouts = Rollouts(trainer, client, self._ask)
        self._absent: set[int] = set()
        self._missed_at = 0.0
        self._warnings = Interval(_WARNING_SECONDS, starts_due=True)
        self._asked_at = 0.0
        self._sent_at = 0.0
        self._latest_item_at = 0.0

    def _ask(self, request: RolloutRequest) -> None:
        if self._absent:
            self._absent -= self._actors.idle_since(self._missed_at)
        everyone = self._actors.indices()
        self._variables.request = request._replace(actors=sorted(everyone - self._absent or everyone))
        self._variables.publish()
        self._asked_at = self._latest_item_at = self._sent_at = time.monotonic()

    def _ask_again(self) -> None:
        now = self._sent_at = time.monotonic()
        if idle := self._actors.idle_since(now - _RECENT_REPORT_SECONDS):
            self._absent, self._missed_at = self._actors.indices() - idle, now
            missing = self._client.size - self._client.collected
            self._variables.request = RolloutRequest(self._client.table, missing, sorted(idle))
            if self._absent and self._warnings.is_due():
                names = ", ".join(map(str, sorted(self._absent)))
                _log.warning(f"a rollout's share did not come from actor {names:.200}; the others write it meanwhile")
        self._variables.publish()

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
            self._ask_again()

    def act(self) -> None:
        """Nothing: the actors step when they are sent weights."""

    def note_update(self) -> None:
        """Nothing: the dataset says when it needs more."""

    def discard(self, state: pacing.State) -> None:
        """Nothing: no insert waits in this process."""
