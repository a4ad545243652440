"""The Launchpad launcher: `PyNode`s under `local_mp`, and no courier.

Launchpad neither restarts a node nor, in a terminal, notices a crash. So the nodes keep records in the run
directory, our supervisor reads those, and an actor that it restarts is its own child.
"""

import functools
import importlib.util
import os
import sys
import sysconfig
import time
import uuid
from collections.abc import Callable
from typing import Any

from acmekit.errors import AcmekitError, Interrupted, UsageError
from acmekit.launch import runner
from acmekit.launch.experiment import Experiment, Job
from acmekit.launch.nodes import host, shipping
from acmekit.launch.stopping import Stop
from acmekit.launch.supervisor import Child, Recorded, Supervisor

_START_SECONDS = 240.0


def launch(job: Job, stop: Stop) -> None:
    _prepare_launchpad()
    supervisor = Supervisor(job)
    supervisor.claim()
    # In a process of its own, since Launchpad takes over its launcher's signals and kills it after ten seconds.
    starter = Child(job, "launchpad", ["acmekit.launch.launchpad_main", supervisor.token], supervisor.packed, {})
    try:
        _supervise(supervisor, stop, lambda: starter.outcome() is None)
    finally:
        starter.kill()


def make_launchpad_program(
    experiment: Experiment, out: str | os.PathLike[str] | None = None, *, resume: bool = False, **options: Any
) -> Any:
    """An `lp.Program` to launch with `lp.launch(program, "local_mp")`. The arguments are those of `run`.

    Launchpad's exit status says little; summary.json in the run directory says how the run ended.
    """
    _prepare_launchpad()
    import launchpad

    job = runner.prepare(experiment, out, resume, options | {"launcher": "launchpad"})
    token, packed = uuid.uuid4().hex, shipping.pack(job)
    program = node_program(job, token, packed)
    supervise = functools.partial(_supervisor_node, token, packed, resume, host.identity())
    program.add_node(launchpad.PyNode(supervise), label="supervisor")
    return program


def node_program(job: Job, token: str, packed: bytes) -> Any:
    import launchpad

    program = launchpad.Program("acmekit")
    for name in host.node_names(job):
        node = launchpad.PyNode(functools.partial(host.host, name, token, str(job.directory), packed))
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

    supervisor.run(stop, lambda name: Recorded(supervisor.job, name, could_start), supervisor.spawn)


def _supervisor_node(token: str, packed: bytes, resume: bool, launcher: dict[str, Any]) -> None:
    import launchpad

    job, stop, has_started = shipping.unpack(packed), Stop(), False
    host.enforce(stop, launcher, lambda: bool(job.directory.read("nodes/saving")))

    def supervise(job: Job, stop: Stop) -> None:
        nonlocal has_started
        supervisor, has_started = Supervisor(job, token), True
        supervisor.claim()
        _supervise(supervisor, stop, lambda: True)

    try:
        runner.execute(job, resume, supervise, stop)
    except Interrupted:
        pass
    except AcmekitError as error:
        sys.exit(f"error: {error}")
    finally:
        if not has_started:  # The other nodes are still waiting for their claim.
            launchpad.stop()
