"""Training commands as processes, a few at a time."""

import collections
import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from acmekit.runs import RunDirectory


def train_all(commands: Mapping[Path, Sequence[str]], at_once: int) -> Generator[tuple[Path, int], None, None]:
    """Starts or continues `acmekit train` in each directory, and yields it with the exit status as it ends.

    However this ends, the runs that are going save and stop first.
    """
    waiting, running = collections.deque(commands), dict[Path, subprocess.Popen[bytes]]()
    threads = max(1, (psutil.cpu_count() or 1) // at_once)
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                out = waiting.popleft()
                running[out] = _start(out, commands[out], threads)
            time.sleep(0.1)
            for out in [out for out, process in running.items() if process.poll() is not None]:
                with running.pop(out) as process:
                    yield out, process.returncode
    finally:
        with contextlib.ExitStack() as stack:
            for process in running.values():
                stack.enter_context(process).terminate()


def log_of(out: Path) -> Path:
    """Beside the run, since a refused one leaves no directory."""
    return out.with_name(f"{out.name}.log")


def _start(out: Path, arguments: Sequence[str], threads: int) -> subprocess.Popen[bytes]:
    out.parent.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "acmekit.cli.tethered", "train", *arguments, "--resume", "--out", str(out)]
    with open(log_of(out), "ab") as log:  # In a session of its own, so that Ctrl-C stops it once, not twice.
        environment = {"NPROC": str(threads), "OMP_NUM_THREADS": str(threads)} | dict(
            os.environ
        )  # NPROC sizes XLA's pool.
        streams: Any = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
        return subprocess.Popen(command, env=environment, start_new_session=True, **streams)


def is_finished(out: Path, steps: int) -> bool:
    summary = RunDirectory(out).read("summary")
    return summary.get("status") == "finished" and summary["actor_steps"] >= steps
