"""The launcher that runs each node as a child process on this host."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from acmekit.launch import placement
from acmekit.launch.supervisor import NodeHandle, Supervisor, final_outcome
from acmekit.runs import RunDirectory
from acmekit.runs.nodes import NodeFiles, Outcome
from acmekit.system import stopping
from acmekit.system.processes import signal_name
from acmekit.system.stopping import Stop
from acmekit.training.context import RunContext


def launch(context: RunContext, stop: Stop) -> None:
    """Starts the run's nodes, and supervises them until the run ends."""
    supervisor = Supervisor(context)
    supervisor.claim()
    supervisor.run(stop, start=functools.partial(spawn, supervisor))


def spawn(supervisor: Supervisor, name: str) -> NodeHandle:
    """Starts one of a supervisor's nodes as a child of this process."""
    directory, options = supervisor.context.directory, supervisor.context.options
    NodeFiles(directory).remove(name)
    environment = placement.node_environment(name, placement.count_local_actors(options))
    arguments = ["acmekit.launch.nodes", name, supervisor.token, str(directory)]
    return ChildProcess(directory, name, arguments, supervisor.packed, environment)


class ChildProcess:
    """`python -m` in a session of its own, so that Ctrl-C reaches only the supervisor, which orders the stop.

    Args:
        directory: The run, which gets the process's log.
        name: The name of the node, and of its log.
        arguments: The module and its arguments.
        payload: What it reads on standard input.
        environment: Variables to set for it.
    """

    def __init__(
        self,
        directory: RunDirectory,
        name: str,
        arguments: Sequence[str],
        payload: bytes,
        environment: Mapping[str, str],
    ) -> None:
        self._directory = directory
        self._name = name
        with tempfile.TemporaryFile() as source, open(directory.log(name), "ab") as log:
            source.write(payload)
            source.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-m", *arguments],
                stdin=source,
                stdout=log,
                stderr=log,
                env={**os.environ, **environment, **_python_path()},
                start_new_session=True,
            )

    def outcome(self) -> Outcome | None:
        status = self._process.poll()
        if status is None:
            return None
        how = f"it was killed by {signal_name(-status)}" if status < 0 else f"it exited with status {status}"
        return final_outcome(self._directory, self._name, how)

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        """Ends it and all that it has started."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # One that a hung disk holds ends only when that answers.
            self._process.wait(stopping.KILL_SECONDS)


def _python_path() -> dict[str, str]:
    """Lets a child import acmekit from a checkout, which may be on a path that only this process has."""
    root = str(Path(__file__).parents[2])
    if root.endswith("-packages"):
        return {}
    inherited = os.environ.get("PYTHONPATH")
    return {"PYTHONPATH": f"{inherited}{os.pathsep}{root}" if inherited else root}
