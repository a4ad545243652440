"""Finds runs, and groups those that differ only in their seed."""

import dataclasses
import json
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from acmekit.errors import UsageError
from acmekit.reports.curves import MAX_POINTS, Curve, read_curves
from acmekit.reports.estimates import Estimate, estimate
from acmekit.runs import RunDirectory
from acmekit.runs.config import RunConfig
from acmekit.runs.identity import Identity

_log = logging.getLogger(__name__)

MAX_DEPTH = 4
MAX_RUNS = 10_000


@dataclasses.dataclass(frozen=True)
class Run:
    """What a report shows of one run."""

    path: Path
    seed: int
    settings: dict[str, Any]
    """What it has in common with the other seeds of its experiment."""
    summary: dict[str, Any]
    """summary.json or, while the run goes on, status.json."""
    curves: dict[tuple[str, str], Curve]

    @classmethod
    def read(cls, directory: RunDirectory) -> "Run":
        """Reads the run in a directory."""
        identity = Identity.of(RunConfig.read(directory))
        settings: dict[str, Any] = identity.without_seed()
        summary = directory.read("summary") or directory.read("status") | {"status": "unfinished"}
        curves = read_curves(directory.path, settings.get("min_replay_size") or 0)
        return cls(directory.path, identity.seed, settings, summary, curves)


@dataclasses.dataclass(frozen=True)
class Group:
    """The seeds of one setting. `label` has the settings in which it differs from other groups on its environment."""

    label: str
    runs: list[Run]

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that its runs share."""
        return self.runs[0].settings

    @property
    def counted(self) -> list[Run]:
        """The runs behind the estimates: for each seed the longest, and no failed one unless all have failed."""
        sound = [run for run in self.runs if run.summary["status"] != "failed"] or self.runs
        by_seed = {run.seed: run for run in sorted(sound, key=lambda run: run.summary.get("actor_steps", 0))}
        return [by_seed[seed] for seed in sorted(by_seed)]

    def left_out(self) -> str:
        """How many runs are not counted and why, in words, or "" if all are."""
        counted = [run.path for run in self.counted]
        statuses = [run.summary["status"] for run in self.runs if run.path not in counted]
        failed = statuses.count("failed")
        counts = {"failed": failed, "with a repeated seed": len(statuses) - failed}
        return ", ".join(f"{count} {reason}" for reason, count in counts.items() if count)

    def scores(self) -> list[float]:
        """The latest evaluation of each counted run that has had one."""
        return [score for run in self.counted if (score := run.summary.get("eval_return")) is not None]

    def band(self, key: tuple[str, str]) -> tuple[np.ndarray, Estimate] | None:
        """A curve over seeds, where each of those that have it has reached."""
        curves = [run.curves[key] for run in self.counted if key in run.curves]
        if not curves:
            return None
        if len(curves) == 1:
            return curves[0].x, estimate(curves[0].y[:, None])
        start = max(curve.x[0] for curve in curves)
        end = min(curve.x[-1] for curve in curves)
        count = min(MAX_POINTS, *(len(curve.x) for curve in curves)) if start < end else 1
        x = np.linspace(start, max(start, end), count)
        return x, estimate(np.stack([np.interp(x, curve.x, curve.y) for curve in curves], axis=-1))


def find_runs(paths: Iterable[str | os.PathLike[str]]) -> list[RunDirectory]:
    """The runs at these paths. Each is a run, or a folder with runs up to `MAX_DEPTH` levels below it."""
    found: dict[Path, RunDirectory] = {}
    for path in paths:
        below = _runs_under(RunDirectory(path), MAX_DEPTH)
        if not below:
            raise UsageError(f"there is no run in {path}.\nGive a directory that training printed, or one above it.")
        found |= {run.path.resolve(): run for run in below}
    if len(found) > MAX_RUNS:
        raise UsageError(f"that is {len(found):,} runs, above the limit of {MAX_RUNS:,}.\nReport on a part of them.")
    return list(found.values())


def _runs_under(directory: RunDirectory, depth: int) -> list[RunDirectory]:
    if "builder" in directory.read("config"):
        return [directory]
    if directory.holds_run() and (directory.path / "metrics").is_dir():
        _log.warning(f"{directory} is left out, as its config.json is damaged")
    children = sorted(directory.path.glob("*/")) if depth and directory.path.is_dir() else []
    return [run for child in children if child.is_dir() for run in _runs_under(RunDirectory(child), depth - 1)]


def differing(settings: Sequence[Mapping[str, object]]) -> list[str]:
    """The names whose value is not the same in all of these."""
    names = dict.fromkeys(name for each in settings for name in each)
    return [name for name in names if len({json.dumps(each.get(name)) for each in settings}) > 1]


def group_runs(directories: Iterable[RunDirectory]) -> dict[str, list[Group]]:
    """The groups, by environment."""
    alike: dict[str, dict[str, list[Run]]] = {}
    for run in sorted(map(Run.read, directories), key=lambda run: run.seed):
        by_settings = alike.setdefault(run.settings["environment"], {})
        by_settings.setdefault(json.dumps(run.settings, sort_keys=True), []).append(run)
    return {environment: _labelled(list(by_settings.values())) for environment, by_settings in sorted(alike.items())}


def _labelled(sets: list[list[Run]]) -> list[Group]:
    groups = []
    for runs in sets:
        own = runs[0].settings
        names = differing([other[0].settings for other in sets if other[0].settings["agent"] == own["agent"]])
        groups.append(Group(" ".join([own["agent"], *(f"{name}={own.get(name)}" for name in names)]), runs))
    return sorted(groups, key=lambda group: group.label)
