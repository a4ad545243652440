"""The Launchpad launcher: `PyNode`s under `local_mp`, and no courier.

Launchpad neither restarts a node nor, in a terminal, notices a crash. So the nodes keep records in the run
directory, our supervisor reads those, and an actor that it restarts is its own child.
"""

import functools
import importlib.util
import os
import platform
import signal
import sys
import sysconfig
import time
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING

from acmekit.config import code_records, recording
from acmekit.config.experiment import Experiment
from acmekit.errors import AcmekitError, Interrupted, UsageError
from acmekit.launch import pickling, placement, processes
from acmekit.launch.nodes.process import run_node, tie_to_owner
from acmekit.launch.opening import open_run
from acmekit.launch.runner import prepare
from acmekit.launch.supervisor import NodeHandle, Supervisor, final_outcome
from acmekit.runs import RunDirectory
from acmekit.runs.nodes import NodeFiles, Outcome, Owner
from acmekit.runs.record import RunRecord
from acmekit.system.processes import ProcessIdentity
from acmekit.system.stopping import Stop
from acmekit.training.context import RunContext

if TYPE_CHECKING:
    from launchpad import Program

_START_SECONDS = 240.0


def launch(context: RunContext, stop: Stop) -> None:
    """Has Launchpad start the run's nodes, and supervises them until the run ends."""
    _prepare_launchpad()
    supervisor = Supervisor(context)
    supervisor.claim()
    # In a process of its own, since Launchpad takes over its launcher's signals and kills it after ten seconds.
    arguments = ["acmekit.launch.launchpad", supervisor.token]
    starter = processes.ChildProcess(context.directory, "launchpad", arguments, supervisor.packed, environment={})
    try:
        _supervise(supervisor, stop, is_launching=lambda: starter.outcome() is None)
    finally:
        starter.kill()


def make_launchpad_program(
    experiment: Experiment,
    out: str | os.PathLike[str] | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    **options: object,
) -> "Program":
    """An `lp.Program` to launch with `lp.launch(program, "local_mp")`. The arguments are as for `run`.

    Launchpad's exit status says little; summary.json in the run directory says how the run ended.
    """
    _prepare_launchpad()
    import launchpad

    context = prepare(experiment, out, resume, options | {"launcher": "launchpad"}, overwrite)
    code_records.warn_of_what_cannot_be_loaded(experiment)
    # Here, as only this process knows the script that it runs.
    record = recording.describe(context.experiment, context.options, context.spaces, context.directory)
    token = uuid.uuid4().hex
    packed = pickling.pack(context)
    program = _node_program(context, token, packed)
    supervise = functools.partial(_supervisor_node, token, packed, record, resume, overwrite, ProcessIdentity.of())
    program.add_node(launchpad.PyNode(supervise), label="supervisor")
    return program


def _node_program(context: RunContext, token: str, packed: bytes) -> "Program":
    """A program of the run's nodes, which wait for a supervisor with this token."""
    import launchpad

    program = launchpad.Program("acmekit")
    for name in placement.node_names(context):
        node = launchpad.PyNode(functools.partial(run_node, name, token, str(context.directory), packed))
        program.add_node(node, label=name.partition("_")[0])
    return program


def _prepare_launchpad() -> None:
    if importlib.util.find_spec("launchpad") is None:
        raise UsageError(
            "Launchpad has wheels only up to Python 3.10, and is not installed here.\n"
            "Install acmekit on Python 3.10 (`make train-launchpad` does), or use --launcher processes."
        )
    # A node imports Launchpad, which links libpython, before any code of ours can load it.
    folders = [os.environ.get("LD_LIBRARY_PATH"), sysconfig.get_config_var("LIBDIR"), f"{sys.base_prefix}/lib"]
    paths = [path for folder in folders if folder for path in folder.split(os.pathsep)]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(dict.fromkeys(paths))


def _supervise(supervisor: Supervisor, stop: Stop, is_launching: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _START_SECONDS

    def could_start() -> bool:
        return is_launching() and time.monotonic() < deadline

    def adopt(name: str) -> NodeHandle:
        return _LaunchpadNode(supervisor.context.directory, name, could_start)

    supervisor.run(stop, start=adopt, restart=functools.partial(processes.spawn, supervisor))


class _LaunchpadNode:
    """The supervisor's hold on a node that Launchpad starts, which is known by its record in the run directory.

    `could_start` says whether a node that has no record yet may still come.
    """

    def __init__(self, directory: RunDirectory, name: str, could_start: Callable[[], bool]) -> None:
        self._directory = directory
        self._files = NodeFiles(directory)
        self._name = name
        self._could_start = could_start
        self._was_terminated = False

    def outcome(self) -> Outcome | None:
        record = self._files.read(self._name)
        if record is None and self._could_start() and not self._was_terminated:
            return None
        if record is not None and record.process.find():
            return None
        return final_outcome(self._directory, self._name, "it was killed, or crashed outside Python")

    def terminate(self) -> None:
        self._was_terminated = True
        self._send(signal.SIGTERM)

    def kill(self) -> None:
        self._send(signal.SIGKILL)

    def _send(self, signal_number: int) -> None:
        if record := self._files.read(self._name):
            record.process.send_signal(signal_number)


def _supervisor_node(
    token: str, packed: bytes, record: RunRecord, resume: bool, overwrite: bool, user_process: ProcessIdentity
) -> None:
    """The supervisor as one more node, in a program that the user launches."""
    import launchpad

    context = pickling.unpack(packed)
    stop = Stop()
    has_claimed = False
    tie_to_owner(Owner(user_process, platform.node()), stop, NodeFiles(context.directory))

    try:
        with open_run(context, record, resume=resume, overwrite=overwrite, stop=stop) as opened:
            if opened.has_work_left:
                supervisor = Supervisor(context, token)
                supervisor.claim()
                has_claimed = True
                _supervise(supervisor, stop, is_launching=lambda: True)
    except Interrupted:
        pass
    except AcmekitError as error:
        sys.exit(f"error: {error}")
    finally:
        if not has_claimed:  # The other nodes are still waiting for the claim.
            launchpad.stop()


def _launch_nodes(token: str, packed: bytes) -> None:
    """The work of the process that `launch` starts."""
    import launchpad

    program = _node_program(pickling.unpack(packed), token, packed)
    # In this terminal Launchpad lets the other nodes run on when one dies, which a restart needs.
    launchpad.launch(program, "local_mp", terminal="current_terminal").wait()


if __name__ == "__main__":
    _launch_nodes(token=sys.argv.pop(), packed=sys.stdin.buffer.read())
