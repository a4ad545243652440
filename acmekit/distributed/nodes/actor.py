"""The actor node."""

import contextlib
import threading
import time

from acmekit.distributed import control
from acmekit.distributed.connection import Connection
from acmekit.distributed.messages import IDLE
from acmekit.distributed.reporter import Reporter
from acmekit.distributed.variables import VariableClient, poll_seconds
from acmekit.system.stopping import Stopped
from acmekit.system.threads import start_thread
from acmekit.training.bound_builder import BoundBuilder
from acmekit.training.context import RunContext
from acmekit.training.on_policy import OnPolicyActor
from acmekit.training.rollout import RolloutWorker

# News ends a wait at once. Without any, the actor looks this often at whether it should stop.
_WAIT_SECONDS = 0.1
_WRITE_SECONDS = 0.005
# Items are written in chunks, which stay small so that the actor does not run far ahead of a table's limiter.
_CHUNK_ITEMS = 32
_CHUNK_SECONDS = 0.01
_LAST_ITEMS_SECONDS = 0.2
_CLOSE_SECONDS = 1.0


class _RunHasAllSteps(Exception):
    """Ends the acting, from wherever it waits."""


def act(context: RunContext, connection: Connection, index: int) -> None:
    """Steps environments and writes to replay until the run has all its steps."""
    agent = BoundBuilder(context.experiment, context.spaces)
    node = _ActorNode(context, agent, connection, index)
    with contextlib.closing(node), contextlib.suppress(_RunHasAllSteps):
        node.run()


class _ActorNode:
    """Acts in the calling thread. A second thread talks to the learner, so that acting waits for no message."""

    def __init__(self, context: RunContext, agent: BoundBuilder, connection: Connection, index: int) -> None:
        self._context = context
        self._agent = agent
        self._connection = connection
        self._index = index
        self._client = connection.replay_client(on_wait=self._while_waiting)
        self._plane = connection.control_plane(poll_seconds(context.options))
        self._reporter = Reporter(self._plane, index, context.options.num_actors)
        self._variables = VariableClient(context.options, index, self._reporter.run_steps)
        self._variables.join(self._plane)
        self._rollout: RolloutWorker | None = None
        self._error: BaseException | None = None
        self._has_news = threading.Event()
        self._is_closed = False
        self._talking = start_thread("control", self._talk)

    def run(self) -> None:
        """Acts until an exception ends it."""
        while not (self._variables.has_weights() and self._reporter.status):
            self._check()
            self._wait_for_news()
        if self._agent.on_policy:
            self._act_when_asked()
        else:
            self._act_freely()

    def _act_when_asked(self) -> None:
        """Writes a share of a rollout for each message of weights that asks for one."""
        reporter, variables = self._reporter, self._variables
        actor = OnPolicyActor(self._context, self._agent, self._client, variables, variables.normalisers, self._index)
        self._rollout = actor.rollout
        reporter.normalisers = actor.rollout.environments.normalisers.statistics
        answered = None
        while True:
            self._check()
            weights = variables.latest
            if weights and weights.request and weights is not answered:
                answered = weights
                variables.get_variables(["policy"])  # This counts the version as read.
                actor.begin(weights, weights.request)
            if not actor.is_due:
                reporter.note_waiting(IDLE)
                self._client.push()
                self._wait_for_news()
            elif not reporter.may_step():
                reporter.note_waiting("waiting for the learner to count its steps")
                self._wait_for_news()
            else:
                reporter.note_waiting(None)
                steps, episodes = actor.step()
                reporter.record(steps, episodes.values())

    def _act_freely(self) -> None:
        """Steps with the newest weights, as fast as replay's limiter allows."""
        reporter = self._reporter
        rollout = RolloutWorker(
            self._context, self._agent, self._client, self._variables, self._variables.normalisers, self._index
        )
        self._rollout = rollout
        reporter.normalisers = rollout.environments.normalisers.statistics
        written_at = 0.0
        while True:
            self._check()
            reporter.note_waiting(None)
            steps, episodes = rollout.step()
            if not reporter.may_step(unrecorded_steps=steps):  # The run may end as soon as it hears of these steps.
                rollout.write_held()
                self._client.push(_LAST_ITEMS_SECONDS)
            elif time.monotonic() >= written_at + self._chunk_seconds() or rollout.held_items >= _CHUNK_ITEMS:
                written_at = time.monotonic()
                rollout.write_held()
            reporter.record(steps, episodes.values())
            while rollout.is_writing(_WRITE_SECONDS):
                self._while_waiting()
            while not reporter.may_step():
                rollout.write_held()
                self._while_waiting("waiting for the learner to count its steps")
                self._wait_for_news()

    def _chunk_seconds(self) -> float:
        if self._context.options.lockstep:
            return 0.0
        return max(_CHUNK_SECONDS, self._reporter.few_steps_seconds())

    def _wait_for_news(self) -> None:
        self._has_news.wait(_WAIT_SECONDS)
        self._has_news.clear()

    def _while_waiting(self, reason: str = "waiting to insert into replay") -> None:
        self._check()
        if self._rollout:
            self._reporter.note_waiting(reason)
            self._rollout.fetch_weights()  # In lockstep, the learner goes on only once this version is read.

    def _check(self) -> None:
        if self._reporter.run_has_all_steps():
            raise _RunHasAllSteps
        if self._error:
            raise self._error
        self._connection.check()

    def _talk(self) -> None:
        try:
            while not self._is_closed:
                self._listen()
                self._reporter.report_if_due(self._variables.version, self._variables.versions_read)
        except (Exception, Stopped) as error:
            self._error = error
            self._has_news.set()

    def _listen(self) -> None:
        """Waits for the learner's next message, or until a report is due."""
        variables = self._variables
        seconds = self._reporter.seconds_to_report()
        keep_seconds = 0.0 if self._agent.on_policy else self._reporter.few_steps_seconds()
        if pause := variables.seconds_until_wanted(keep_seconds):
            news = self._plane.news([control.STATUS], min(seconds, pause))
        else:
            news = self._plane.news([control.STATUS, variables.channel], seconds)
        if status := news.get(control.STATUS):
            self._client.max_priorities.update(status.max_priorities)
            self._reporter.status = status
        if weights := news.get(variables.channel):
            variables.take(weights)
        if news:
            self._has_news.set()

    def close(self) -> None:
        """Closes the environments, and ends the second thread."""
        try:
            if self._rollout:
                self._rollout.close()
        finally:
            self._is_closed = True
            self._talking.join(_CLOSE_SECONDS)
