"""Training commands as processes, a few at a time."""

import collections
import contextlib
import dataclasses
import functools
import os
import re
import subprocess
import sys
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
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
    private = functools.partial(os.open, mode=0o600)  # The log has whatever the environment prints.
    with open(log_of(out), "ab", opener=private) as log:
        # In a session of its own, so that Ctrl-C stops it once, not twice.
        return subprocess.Popen(
            command, env=environment, start_new_session=True, stdin=subprocess.PIPE, stdout=log, stderr=log
        )


def runs_in(folder: Path) -> Iterator[RunDirectory]:
    """The seeds that one point of a grid already has."""
    return filter(RunDirectory.holds_run, map(RunDirectory, sorted(folder.glob("seed*"))))


class Point:
    """One point of a grid, as its runs would be recorded. Options that it could not run with are refused."""

    def __init__(self, request: Request, spaces: Spaces) -> None:
        self._request = request
        context = RunContext(request.experiment, parse_options(request.options), spaces, RunDirectory("."))
        config = recording.describe(context)
        self._wanted = Identity.of(config)
        self._run_shares = set(config.run_shares)

    def require_same_runs(self, folder: Path) -> None:
        """Refuses a folder with a seed that was trained otherwise, since adding to it would mix the two."""
        for directory in runs_in(folder):
            config, summary = RunConfig.read(directory), read_summary(directory)
            saved = Identity.of(config)
            aspects = (Aspect.AGENT, Aspect.ENVIRONMENT, Aspect.SETTINGS, Aspect.LAUNCH)
            following = self._run_shares.intersection(config.run_shares)  # They differ if the steps do.
            differences = saved.differences(self._wanted, *aspects)
            problems = [f"{name} {old}, not {new}" for name, old, new in differences if name not in following]
            if not (summary and summary.status == "failed"):  # The edit may be what mends it.
                edits = saved.differences(self._wanted, Aspect.CODE)
                problems += [f"other or since edited code for its {each.name.removesuffix('_code')}" for each in edits]
            if re.fullmatch(r"seed\d+", directory.path.name) and directory.path.name != f"seed{config.seed}":
                problems.append(f"seed {config.seed}")
            if problems:
                raise UsageError(f"{directory} was trained with {problems[0]}.\nDelete it, or use another --out.")

    def was_edited(self, out: Path) -> bool:
        """Whether the run in `out` has other code than there was when the sweep began."""
        directory = RunDirectory(out)
        saved = Identity.of(RunConfig.read(directory)) if directory.holds_run() else self._wanted
        return bool(saved.differences(self._wanted, Aspect.CODE))

    def has_work_left(self, out: Path) -> bool:
        """Whether `train --resume` would start, continue or rename the run in `out`."""
        directory = RunDirectory(out)
        if not directory.holds_run():
            return True
        config = RunConfig.read(directory)
        options = parse_options(self._request.experiment.options, config)
        wanted = dataclasses.replace(self._wanted, stop_at_return=options.stop_at_return)
        is_renamed = options.name != config.options.name
        return is_renamed or identity.has_work_left(Identity.of(config), read_summary(directory), wanted)
