"""The supervisor's hold on a node, however it was started."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from acmekit.distributed.pickling import PACKAGE_FOLDER
from acmekit.runs import RunDirectory
from acmekit.runs.nodes import NodeFiles, Outcome
from acmekit.system import stopping


class NodeHandle(Protocol):
    """One started node."""

    def outcome(self) -> Outcome | None:
        """How it ended, or None while it runs."""

    def terminate(self) -> None:
        """Asks it to stop."""

    def kill(self) -> None:
        """Ends it at once."""


class RecordedNode:
    """A node that something else starts on this host, known by the record that it keeps in the run directory.

    `could_start` says whether a node that has no record yet may still come.
    """

    def __init__(self, directory: RunDirectory, name: str, could_start: Callable[[], bool]) -> None:
        self._directory = directory
        self._files = NodeFiles(directory)
        self._name = name
        self._could_start = could_start
        self._was_terminated = False

    def outcome(self) -> Outcome | None:
        """How it ended, or None while it runs or may yet start."""
        record = self._files.read(self._name)
        if record is None and self._could_start() and not self._was_terminated:
            return None
        if record is not None and record.process.find():
            return None
        return _last_words(self._directory, self._name, "it was killed, or crashed outside Python")

    def terminate(self) -> None:
        """Asks it to stop."""
        self._was_terminated = True
        self._send(signal.SIGTERM)

    def kill(self) -> None:
        """Ends it at once."""
        self._send(signal.SIGKILL)

    def _send(self, signal_number: int) -> None:
        if record := self._files.read(self._name):
            record.process.send_signal(signal_number)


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
        """How it ended, or None while it runs."""
        status = self._process.poll()
        if status is None:
            return None
        how = f"it was killed by {signal.Signals(-status).name}" if status < 0 else f"it exited with status {status}"
        return _last_words(self._directory, self._name, how)

    def terminate(self) -> None:
        """Asks it to stop."""
        self._process.terminate()

    def kill(self) -> None:
        """Ends it and all that it has started."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # One that a hung disk holds ends only when that answers.
            self._process.wait(stopping.KILL_SECONDS)


def _last_words(directory: RunDirectory, name: str, how_it_died: str) -> Outcome:
    """The outcome that a node recorded before its process ended or, if there is none, its death."""
    record = NodeFiles(directory).read(name)
    if record and record.outcome:
        return record.outcome
    return Outcome("death", f"{how_it_died}. Its log is {directory.log(name)}")


def _python_path() -> dict[str, str]:
    """Lets a child import acmekit from a checkout, which may be on a path that only this process has."""
    root = str(PACKAGE_FOLDER.parent)
    if root.endswith("-packages"):
        return {}
    inherited = os.environ.get("PYTHONPATH")
    return {"PYTHONPATH": f"{inherited}{os.pathsep}{root}" if inherited else root}
