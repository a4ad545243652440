"""Training commands as processes, a few at a time."""

import collections
import contextlib
import functools
import os
import subprocess
import sys
import time
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import IO, cast

from acmekit.system import allowance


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
                # Closing its input stops it. A signal as well would be a second request, and break into its clean-up.
                cast(IO[bytes], stack.enter_context(process).stdin).close()


def log_of(out: Path) -> Path:
    """The file that takes a run's output. It lies beside the run, since a refused one leaves no directory."""
    return out.with_name(f"{out.name}.log")


def _start(out: Path, arguments: Sequence[str], threads: int) -> subprocess.Popen[bytes]:
    out.parent.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "acmekit.cli.die_with_parent", "train", *arguments, "--resume", "--out", str(out)]
    environment = {"NPROC": str(threads), "OMP_NUM_THREADS": str(threads), **os.environ}  # NPROC sizes XLA's pool.
    private = functools.partial(os.open, mode=0o600)  # The log has whatever the environment prints.
    with open(log_of(out), "ab", opener=private) as log:
        # In a session of its own, so that Ctrl-C stops it once, not twice.
        return subprocess.Popen(
            command, env=environment, start_new_session=True, stdin=subprocess.PIPE, stdout=log, stderr=log
        )
