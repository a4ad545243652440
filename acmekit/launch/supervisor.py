"""Watches the nodes, restarts those that can be, and stops them all. Every launcher with several processes uses it."""

import collections
import logging
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from acmekit.errors import AcmekitError, RunError, UsageError
from acmekit.launch import pickling, placement
from acmekit.replay.memory.client import TableNeedsReverb
from acmekit.runs import RunDirectory
from acmekit.runs.nodes import NodeFiles, Outcome
from acmekit.system import stopping
from acmekit.system.processes import ProcessIdentity
from acmekit.system.stopping import Stop
from acmekit.training.context import RunContext

_log = logging.getLogger(__name__)

RESTART_WINDOW_SECONDS = 300.0
_POLL_SECONDS = 0.1
# A signal to the whole job may reach a node this long before it reaches the supervisor.
_SIGNAL_LAG_SECONDS = 0.3


class NodeHandle(Protocol):
    """One started node."""

    def outcome(self) -> Outcome | None:
        """How it ended, or None while it runs."""

    def terminate(self) -> None:
        """Asks it to stop."""

    def kill(self) -> None:
        """Ends it at once."""


StartNode = Callable[[str], NodeHandle]


class Supervisor:
    """The owner of one launch's nodes. They begin their work once it has claimed the run with their `token`."""

    def __init__(self, context: RunContext, token: str | None = None) -> None:
        self.context = context
        self.token = token or uuid.uuid4().hex
        self.packed = pickling.pack(context)
        self._files = NodeFiles(context.directory)
        self._nodes: dict[str, NodeHandle] = {}
        self._restart_times: dict[str, list[float]] = collections.defaultdict(list)

    def claim(self, helpers: Sequence[ProcessIdentity] = ()) -> None:
        """Clears what an earlier launch left, and lets the nodes that hold this launch's token start.

        `helpers` are processes that the nodes should end if this one is killed.
        """
        self._files.forget_nodes()
        self._files.take_ownership(self.token, helpers)

    def run(self, stop: Stop, start: StartNode, restart: StartNode | None = None) -> None:
        """Starts the nodes, and returns when the learner has ended or on a request to stop. None outlives the call."""
        with stop.protected():
            try:
                for name in placement.node_names(self.context):
                    self._nodes[name] = start(name)
                while not stop and not self._has_ended(stop, restart or start):
                    time.sleep(_POLL_SECONDS)
            finally:
                learner_outcome = self._shut_down()
        if learner_outcome and learner_outcome.kind in ("fatal", "crash"):  # One that is stopped may fail to save.
            raise _failure("learner", learner_outcome)

    def _has_ended(self, stop: Stop, restart: StartNode) -> bool:
        """Deals with the nodes that have ended, in the order of cause: the learner's troubles may be replay's."""
        outcomes = {name: outcome for name, node in self._nodes.items() if (outcome := node.outcome())}
        if any(outcome.kind != "done" for outcome in outcomes.values()):
            time.sleep(_SIGNAL_LAG_SECONDS)
        if stop:
            return True
        learner_ended_well = "learner" in outcomes and outcomes["learner"].error is None
        for name, outcome in outcomes.items():
            if name == "learner" and learner_ended_well:
                stop.signal_number = outcome.signal
                return True
            if name == "replay" and learner_ended_well and outcome.error is None:
                continue
            if name in ("replay", "learner") or outcome.kind in ("refused", "fatal"):
                raise _failure(name, outcome)
            if outcome.kind != "done":
                self._nodes[name].kill()
                self._count_restart(name, outcome)
                self._nodes[name] = restart(name)
        return False

    def _count_restart(self, name: str, outcome: Outcome) -> None:
        now = time.monotonic()
        recent = [when for when in self._restart_times[name] if now - when < RESTART_WINDOW_SECONDS]
        if len(recent) >= self.context.options.max_restarts:
            raise _failure(name, outcome, f" again, after {len(recent)} restarts (--max-restarts)" if recent else "")
        self._restart_times[name] = [*recent, now]
        _log.warning(f"restarting {name.replace('_', ' ')}: {_cause(outcome).splitlines()[0]}")

    def _shut_down(self) -> Outcome | None:
        """Stops every node, and returns the learner's outcome. The learner saves first, while replay is still there."""
        learner = self._nodes.get("learner")
        for name, node in self._nodes.items():
            if name != "replay":
                node.terminate()
        learner_outcome = None
        if learner:
            self._wait_for([learner], stopping.NODE_EXIT_SECONDS, self._files.is_saving_replay)
            learner_outcome = learner.outcome()
        if "replay" in self._nodes:
            self._nodes["replay"].terminate()
        self._wait_for(self._nodes.values(), stopping.KILL_SECONDS)
        for node in self._nodes.values():
            node.kill()
        return learner_outcome

    def _wait_for(
        self, nodes: Collection[NodeHandle], seconds: float, extend_while: Callable[[], bool] = lambda: False
    ) -> None:
        deadline = time.monotonic() + seconds
        while any(node.outcome() is None for node in nodes) and time.monotonic() < deadline:
            if extend_while():
                deadline = time.monotonic() + seconds
            time.sleep(_POLL_SECONDS / 2)


def final_outcome(directory: RunDirectory, name: str, how_it_died: str) -> Outcome:
    """The outcome that a node recorded before its process ended or, if there is none, its death."""
    record = NodeFiles(directory).read(name)
    if record and record.outcome:
        return record.outcome
    return Outcome("death", f"{how_it_died}. Its log is {directory.log(name)}")


def _cause(outcome: Outcome) -> str:
    return outcome.error or "it was told to stop"


def _failure(name: str, outcome: Outcome, detail: str = "") -> AcmekitError:
    if outcome.kind == "needs_reverb":
        return TableNeedsReverb(outcome.error)
    if outcome.kind == "refused":
        return UsageError(outcome.error)
    return RunError(f"{name.replace('_', ' ')} failed{detail}: {_cause(outcome)}")
