"""Watches the nodes, restarts those that can be, and stops them all. Every launcher with several processes uses it."""

import collections
import contextlib
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import psutil

from acmekit.errors import RunError, UsageError
from acmekit.launch.experiment import Job
from acmekit.launch.nodes import host, shipping
from acmekit.launch.stopping import Stop

_log = logging.getLogger(__name__)

RESTART_WINDOW_SECONDS = 300.0
_POLL_SECONDS = 0.1


class Node(Protocol):
    def outcome(self) -> dict[str, Any] | None:
        """None while it runs; then what `host.outcome_of` gave, or the like for a node that was killed."""

    def terminate(self) -> None: ...

    def kill(self) -> None: ...


class Supervisor:
    def __init__(self, job: Job, token: str | None = None) -> None:
        self.job, self.token = job, token or uuid.uuid4().hex
        self.packed = shipping.pack(job)
        self._restarts: dict[str, list[float]] = collections.defaultdict(list)

    def claim(self, helpers: Iterable[psutil.Process] = ()) -> None:
        """Clears what an earlier launch left, and lets the nodes that hold this launch's token start.

        `helpers` are processes that the nodes should end if this one is killed.
        """
        for path in (self.job.directory.path / "nodes").glob("*.json"):
            if path.stem != "owner":
                path.unlink()
        claim = host.identity() | {"token": self.token, "helpers": list(map(host.identity, helpers))}
        self.job.directory.write(host.LAUNCH_FILE, claim, durable=False)

    def spawn(self, name: str) -> Node:
        """Starts a node as a child of this process."""
        self.job.directory.remove(f"nodes/{name}")
        local_actors = 0 if self.job.options.ray_address else self.job.options.num_actors
        arguments = ["acmekit.launch.nodes", name, self.token, str(self.job.directory)]
        return Child(self.job, name, arguments, self.packed, host.node_environment(name, local_actors))

    def run(self, stop: Stop, start: Callable[[str], Node], restart: Callable[[str], Node] | None = None) -> None:
        """Returns when the learner has ended or a stop was asked for. No node outlives the call."""
        nodes: dict[str, Node] = {}
        with stop.protected():
            try:
                for name in host.node_names(self.job):
                    nodes[name] = start(name)
                while not stop and not self._has_ended(nodes, stop, restart or start):
                    time.sleep(_POLL_SECONDS)
            finally:
                last_words = self._shut_down(nodes)
        # A learner that is stopped may still fail to save.
        if last_words.get("kind") in ("fatal", "crash"):
            raise _failure("learner", last_words)

    def _has_ended(self, nodes: dict[str, Node], stop: Stop, restart: Callable[[str], Node]) -> bool:
        # In the order of cause: the learner's troubles may come from replay's.
        outcomes = {name: outcome for name, node in nodes.items() if (outcome := node.outcome()) is not None}
        if any(outcomes.values()):
            time.sleep(0.3)  # A signal to the whole job may have reached a node before it reached this process.
        if stop:
            return True
        for name, outcome in outcomes.items():
            if name == "learner" and "error" not in outcome:
                stop.signal_number = outcome.get("signal")
                return True
            if name == "replay" and "learner" in outcomes and "error" not in outcome | outcomes["learner"]:
                continue
            if name in ("replay", "learner") or outcome.get("kind") in ("refused", "fatal"):
                raise _failure(name, outcome)
            if outcome:
                nodes[name].kill()
                self._allow_restart(name, outcome)
                nodes[name] = restart(name)
        return False

    def _allow_restart(self, name: str, outcome: dict[str, Any]) -> None:
        now = time.monotonic()
        recent = self._restarts[name] = [when for when in self._restarts[name] if now - when < RESTART_WINDOW_SECONDS]
        if len(recent) >= self.job.options.max_restarts:
            raise _failure(name, outcome, f" again, after {len(recent)} restarts (--max-restarts)" * bool(recent))
        recent.append(now)
        cause = outcome.get("error", "it was told to stop").splitlines()[0]
        _log.warning(f"restarting {name.replace('_', ' ')}: {cause}")

    def _shut_down(self, nodes: dict[str, Node]) -> dict[str, Any]:
        """The learner saves first, while replay is still there. Returns the learner's outcome."""
        for name, node in nodes.items():
            if name != "replay":
                node.terminate()
        self._wait([nodes["learner"]] if "learner" in nodes else [], host.GRACE_SECONDS)
        outcome = (nodes["learner"].outcome() if "learner" in nodes else None) or {}
        if "replay" in nodes:
            nodes["replay"].terminate()
        self._wait(nodes.values(), 2.0)
        for node in nodes.values():
            node.kill()
        return outcome

    def _wait(self, nodes: Iterable[Node], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while any(node.outcome() is None for node in nodes) and time.monotonic() < deadline:
            if seconds >= host.GRACE_SECONDS and self.job.directory.read("nodes/saving"):
                deadline = time.monotonic() + seconds
            time.sleep(_POLL_SECONDS / 2)


def _failure(name: str, outcome: dict[str, Any], detail: str = "") -> Exception:
    if outcome.get("kind") == "refused":
        return UsageError(outcome["error"])
    return RunError(f"{name.replace('_', ' ')} failed{detail}: {outcome.get('error', 'it was told to stop')}")


class Recorded:
    """A node on this host, known by the record that it keeps in the run directory."""

    def __init__(self, job: Job, name: str, could_start: Callable[[], bool]) -> None:
        self._directory, self._name, self._could_start = job.directory, name, could_start
        self._was_terminated = False

    def _record(self) -> dict[str, Any]:
        return self._directory.read(f"nodes/{self._name}")

    def outcome(self) -> dict[str, Any] | None:
        record = self._record()
        if host.find_process(record) if record else self._could_start() and not self._was_terminated:
            return None
        return self._record().get("outcome", self._death())

    def _death(self, how: str = "it was killed, or crashed outside Python") -> dict[str, Any]:
        return {"error": f"{how}. Its log is {self._directory.log(self._name)}", "kind": "death"}

    def _signal(self, number: int) -> None:
        with contextlib.suppress(psutil.Error):
            if process := host.find_process(self._record()):
                process.send_signal(number)

    def terminate(self) -> None:
        self._was_terminated = True
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)


class Child(Recorded):
    """`python -m` in a session of its own, so that Ctrl-C reaches only the supervisor, which orders the stop."""

    def __init__(self, job: Job, name: str, arguments: list[str], payload: bytes, environment: dict[str, str]) -> None:
        super().__init__(job, name, lambda: True)
        # acmekit itself may be on a path that only this process has.
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *_own_root()]))
        with tempfile.TemporaryFile() as source, open(job.directory.log(name), "ab") as log:
            source.write(payload)
            source.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-m", *arguments],
                stdin=source,
                stdout=log,
                stderr=log,
                env=os.environ | environment | ({"PYTHONPATH": path} if path else {}),
                start_new_session=True,
            )

    def outcome(self) -> dict[str, Any] | None:
        if (status := self._process.poll()) is None:
            return None
        how = f"it was killed by {signal.Signals(-status).name}" if status < 0 else f"it exited with status {status}"
        return self._record().get("outcome", self._death(how))

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def _own_root() -> list[str]:
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    return [] if root.endswith("-packages") else [root]
