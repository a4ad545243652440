"""Training commands as processes, a few at a time."""

import collections
import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path

from acmekit.cli.layering import Request
from acmekit.envs import Spaces
from acmekit.errors import UsageError
from acmekit.launch.preparation import parse_options
from acmekit.runs import RunDirectory, identity
from acmekit.runs.config import RunConfig
from acmekit.runs.identity import Aspect, Identity
from acmekit.runs.summary import read_summary
from acmekit.system import allowance
from acmekit.training import recording
from acmekit.training.context import RunContext


def train_all(commands: Mapping[Path, Sequence[str]], at_once: int) -> Generator[tuple[Path, int], None, None]:
    """Starts or continues `acmekit train` in each directory, and yields it with the exit status as it ends.

    However this ends, the runs that are going save and stop first.
    """
    waiting = collections.deque(commands)
    running: dict[Path, subprocess.Popen[bytes]] = {}
    threads = max(1, allowance.cores() // at_once)
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                out = waiting.popleft()
                running[out] = _start(out, commands[out], threads)
            time.sleep(0.1)
            ended = [out for out, process in running.items() if process.poll() is not None]
            for out in ended:
                with running.pop(out) as process:
                    yield out, process.returncode
    finally:
        with contextlib.ExitStack() as stack:
            for process in running.values():
                stack.enter_context(process).terminate()


def log_of(out: Path) -> Path:
    """The file that takes a run's output. It lies beside the run, since a refused one leaves no directory."""
    return out.with_name(f"{out.name}.log")


def _start(out: Path, arguments: Sequence[str], threads: int) -> subprocess.Popen[bytes]:
    out.parent.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "acmekit.cli.die_with_parent", "train", *arguments, "--resume", "--out", str(out)]
    environment = {"NPROC": str(threads), "OMP_NUM_THREADS": str(threads), **os.environ}  # NPROC sizes XLA's pool.
    with open(log_of(out), "ab") as log:  # In a session of its own, so that Ctrl-C stops it once, not twice.
        return subprocess.Popen(
            command, env=environment, start_new_session=True, stdin=subprocess.PIPE, stdout=log, stderr=log
        )


def identity_of(request: Request, spaces: Spaces) -> Identity:
    """The identity of the run that a request would start. Options that it could not run with are refused."""
    context = RunContext(request.experiment, parse_options(request.options), spaces, RunDirectory("."))
    return Identity.of(recording.describe(context))


def has_work_left(out: Path, wanted: Identity) -> bool:
    """Whether the run in `out` must be started or continued, whatever its seed.

    One that was started with other settings is refused, since finishing it would mix the two.
    """
    directory = RunDirectory(out)
    if not directory.holds_run():
        return True
    saved = Identity.of(RunConfig.read(directory))
    changes = saved.differences(wanted, Aspect.AGENT, Aspect.ENVIRONMENT, Aspect.SETTINGS, Aspect.LAUNCH)
    if changes:
        name, old, new = changes[0]
        raise UsageError(f"{out} was trained with {name} {old}, not {new}.\nDelete it, or use another --out.")
    return identity.has_work_left(saved, read_summary(directory), wanted)
