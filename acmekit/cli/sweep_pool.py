"""Training commands as processes, a few at a time."""

import collections
import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from acmekit.cli.request import Request
from acmekit.errors import UsageError
from acmekit.launch import RunOptions, record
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


def has_work_left(out: Path, request: Request) -> bool:
    """Refuses a run that was started with other settings, since finishing it would mix the two."""
    directory, experiment = RunDirectory(out), request.experiment
    if not directory.holds_run():
        return True
    saved, summary, options = directory.config(), directory.read("summary"), RunOptions(**request.options)
    factory: Any = experiment.environment_factory
    old = saved["builder"]["config"] | saved["options"] | saved["environment"]
    new = record.config_values(experiment.builder) | {"name": factory.name, "arguments": factory.arguments}
    new |= {name: getattr(options, name) for name in ("launcher", "replay", "num_actors")}
    new["num_envs"] = options.num_envs or getattr(experiment.builder, "default_num_envs", 1)
    for name, value in json.loads(json.dumps(new)).items():
        if value != old.get(name, value):
            raise UsageError(
                f"{out} was trained with {name} {old[name]}, not {value}.\nDelete it, or use another --out."
            )
    if summary.get("stopped_early"):
        return bool(saved["options"]["stop_at_return"] != options.stop_at_return)
    return summary.get("status") != "finished" or summary["actor_steps"] < experiment.max_num_actor_steps
