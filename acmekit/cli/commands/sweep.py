"""`acmekit sweep`."""

import argparse
import contextlib
import dataclasses
import itertools
import math
import os
import re
import shlex
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path

from acmekit import privacy, settings
from acmekit.cli import sweep_pool
from acmekit.cli.request import Request, make_parser, read_request
from acmekit.config import recording, resuming
from acmekit.config.files import environment_argument
from acmekit.envs import Spaces
from acmekit.errors import UsageError
from acmekit.runs import RunDirectory
from acmekit.runs.record import Aspect, RunRecord
from acmekit.runs.summary import read_summary
from acmekit.settings import setting
from acmekit.training.environments import probe_spaces

MAX_RUNS = 10_000
# Up to the next comma that is not in brackets.
_GRID_VALUE = re.compile(r"(?:\[[^\]]*\]|\([^)]*\)|[^,])+")


@dataclasses.dataclass(frozen=True)
class _Options:
    seeds: tuple[int, ...] = setting((0, 1, 2), "The seeds of each setting.", minimum=0)
    jobs: int = setting(1, "Runs at a time.", minimum=1, maximum=1_000)


def main(arguments: Sequence[str]) -> int:
    """Trains every point of a grid on every seed, and returns the exit status."""
    parser = make_parser("sweep")
    parser.add_argument("--out", required=True, metavar="DIR", help="Holds the runs. Repeat the command to resume.")
    parser.add_argument("--grid", action="append", default=[], metavar="NAME=A,B", help="A setting, and its values.")
    request = read_request(parser, arguments, own=settings.describe(_Options))
    if "seed" in request.given:
        raise UsageError("a sweep sets each run's seed.\nUse --seeds.")
    options, root = _Options(**request.own), RunDirectory(request.arguments.out)
    if root.holds_run():
        raise UsageError(f"{root} holds a single run.\nUse another --out.")
    grid, seeds = _read_grid(request.arguments.grid), list(dict.fromkeys(options.seeds))
    if (total := len(seeds) * math.prod(map(len, grid.values()))) > MAX_RUNS:
        raise UsageError(f"that is {total:,} runs, above the limit of {MAX_RUNS:,}.\nTry fewer values or seeds.")

    commands: dict[Path, list[str]] = {}
    points: dict[Path, Point] = {}
    probed: dict[str, Spaces] = {}
    shared = _without_own_flags(arguments)
    for values in itertools.product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        flags = [*shared, *(flag for name, value in point.items() for flag in _flags(name, value))]
        if request.options.get("name") and point and "name" not in point:
            flags.append(f"--name={request.options['name']} {_label(point)}")
        folder = _folder(root, point)
        if sibling := next(_runs_in(folder), None):  # Presets and defaults may have changed since.
            flags.append(f"--sibling-run={sibling}")
        checked = points[folder] = _checked(flags, probed)
        checked.require_same_runs(folder)
        for seed in seeds:
            out = folder / f"seed{seed}"
            if checked.has_work_left(out):
                commands[out] = [*flags, "--seed", str(seed)]
    with root.lock(".sweep.lock"):
        return _run(commands, points, options.jobs, total, root)


class Point:
    """One point of a grid, as its runs would be recorded. Options that it could not run with are refused."""

    def __init__(self, request: Request, spaces: Spaces) -> None:
        options = request.resolved.options
        options.check()
        self._given = request.resolved.sources.explicit.options
        self._wanted = recording.describe(request.experiment, options, spaces, RunDirectory("."))

    def require_same_runs(self, folder: Path) -> None:
        """Refuses a folder with a seed that was trained otherwise, since adding to it would mix the two."""
        for directory in _runs_in(folder):
            saved, summary = RunRecord.read(directory), read_summary(directory)
            aspects = (Aspect.AGENT, Aspect.ENVIRONMENT, Aspect.SETTINGS, Aspect.LAUNCH)
            schedules = set(saved.run_shares) & set(self._wanted.run_shares)  # They differ if the steps do.
            differences = saved.differences(self._wanted, *aspects)
            problems = [f"{name} {old}, not {new}" for name, old, new in differences if name not in schedules]
            if not (summary and summary.status == "failed"):  # The edit may be what mends it.
                edits = saved.differences(self._wanted, Aspect.CODE)
                problems += [f"other or since edited code for its {each.name.removesuffix('_code')}" for each in edits]
            if re.fullmatch(r"seed\d+", directory.path.name) and directory.path.name != f"seed{saved.seed}":
                problems.append(f"seed {saved.seed}")
            if problems:
                raise UsageError(f"{directory} was trained with {problems[0]}.\nDelete it, or use another --out.")

    def was_edited(self, out: Path) -> bool:
        """Whether the run in `out` has other code than there was when the sweep began."""
        directory = RunDirectory(out)
        return directory.holds_run() and bool(RunRecord.read(directory).differences(self._wanted, Aspect.CODE))

    def has_work_left(self, out: Path) -> bool:
        """Whether `train --resume` would start, continue or rename the run in `out`."""
        directory = RunDirectory(out)
        if not directory.holds_run():
            return True
        saved = RunRecord.read(directory)
        wanted = dataclasses.replace(self._wanted, options=dataclasses.replace(saved.options, **self._given))
        is_renamed = wanted.options.name != saved.options.name
        return is_renamed or resuming.has_work_left(saved, wanted, read_summary(directory))


def _runs_in(folder: Path) -> Iterator[RunDirectory]:
    """The seeds that one point of a grid already has."""
    return filter(RunDirectory.holds_run, map(RunDirectory, sorted(folder.glob("seed*"))))


def _run(
    commands: dict[Path, list[str]], points: dict[Path, Point], at_once: int, total: int, root: RunDirectory
) -> int:
    print(f"{total:,} runs in {root}, of which {total - len(commands):,} are finished", flush=True)
    failures = 0
    with contextlib.closing(sweep_pool.train_all(commands, at_once)) as ending:
        for number, (out, status) in enumerate(ending, total - len(commands) + 1):
            if status:
                failures += 1
            print(f"[{number}/{total}] {out.relative_to(root.path)}: {_outcome(out, status)}", flush=True)
            if points[out.parent].was_edited(out):
                print("warning: its code was edited after the sweep began, so a report keeps it apart", flush=True)
    print(f"to compare them: acmekit report {shlex.quote(str(root))}")
    return 1 if failures else 0


def _outcome(out: Path, exit_status: int) -> str:
    summary = read_summary(RunDirectory(out))
    if exit_status or summary is None:
        return f"failed; see {sweep_pool.log_of(out)}"
    if summary.eval_return is None:
        return summary.status
    return f"{summary.status}, return {summary.eval_return:,.2f}"


def _read_grid(entries: Sequence[str]) -> dict[str, list[str]]:
    grid = {}
    for entry in entries:
        name, _, text = entry.partition("=")
        name = name.strip().lstrip("-")
        name = name if "." in name else name.lower().replace("-", "_")
        values = [value.strip() for value in _GRID_VALUE.findall(text) if value.strip()]
        if not (name and values) or name in grid or name in ("seed", "out"):
            raise UsageError(
                f"cannot sweep over {entry!r:.80}.\nName each setting once, as in --grid learning_rate=1e-3,3e-4 or "
                "--grid 'hidden_sizes=[64,64],[256]'. Seeds go in --seeds."
            )
        grid[name] = list(dict.fromkeys(values))
    return grid


def _flags(name: str, value: str) -> list[str]:
    prefix, dot, key = name.partition(".")
    return [f"--{prefix}={key}={value}"] if dot else [f"--{name}={value}"]


def _label(point: dict[str, str]) -> str:
    return ",".join(f"{name}={_shareable(name, value)}" for name, value in point.items())


def _shareable(name: str, value: str) -> str:
    """A value of the grid, with a tag for each text argument, which may be a secret."""
    if name.replace("-", "_").startswith("env_arg."):
        parsed = environment_argument(f"{name}={value}")[1]
        return value if privacy.is_shareable(parsed) else str(privacy.shareable(parsed))
    return privacy.shareable_call(value) if name in ("wrapper", "network") else value


def _folder(root: RunDirectory, point: dict[str, str]) -> Path:
    """The folder of a point's runs: one that is named after its plain values, or else after its label."""
    plain = _quoted(",".join(f"{name}={value}" for name, value in point.items()))
    if os.path.isdir(root.path / plain):
        return root.path / plain
    if len(name := _quoted(_label(point))) > 240:
        raise UsageError(
            f"the settings {_label(point)!r:.80} are too long to name a folder.\nSweep over fewer at once."
        )
    return root.path / name


def _quoted(label: str) -> str:
    return urllib.parse.quote(label.replace(" ", "_"), "=,[]+") or "default"


def _without_own_flags(arguments: Sequence[str]) -> list[str]:
    own = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--out", "--grid", "--jobs", "--seeds"):
        own.add_argument(flag, nargs="+" if flag == "--seeds" else None)
    return own.parse_known_args(arguments)[1]


def _checked(flags: Sequence[str], probed: dict[str, Spaces]) -> Point:
    """One point of the grid, which is refused now if it is going to be.

    `probed` keeps the spaces of each environment that has been built, so that it is built only once.
    """
    request = read_request(make_parser("train"), flags)
    environment = repr((request.experiment.environment_factory, request.experiment.wrappers))
    if environment not in probed:
        probed[environment] = probe_spaces(request.experiment)
    return Point(request, probed[environment])
