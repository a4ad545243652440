"""The curves that a report plots, read from a run's metrics files."""

import array
import collections
import csv
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

MAX_POINTS = 100
STEPS = "environment steps"
UPDATES = "gradient updates"
SECONDS = "seconds"
EVALUATION = "Evaluation return"
# The CSV column behind each horizontal axis.
_COLUMNS = {STEPS: "actor_steps", UPDATES: "learner_steps", SECONDS: "seconds"}
_SPEED_POINTS = 30

Columns = dict[str, np.ndarray]
CurveKey = tuple[str, str]
"""A curve's title and the name of its horizontal axis."""


class Curve(NamedTuple):
    """The points of one run's curve, in order of `x`. Both arrays are `[point]`."""

    x: np.ndarray
    y: np.ndarray


def read_columns(path: Path) -> Columns:
    """The columns of a metrics file by name, with NaN where a row has no number. A missing file has no columns.

    A last row that is still being written is left out.
    """
    if not path.is_file():
        return {}
    values: dict[str, array.array[float]] = collections.defaultdict(lambda: array.array("d"))
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        whole_lines = (line.replace("\0", "") for line in file if line.endswith("\n"))
        for row in csv.DictReader(whole_lines):
            for name, text in row.items():
                if name is not None:
                    values[name].append(_number(text))
    return {name: np.array(column) for name, column in values.items()}


def _number(text: str | None) -> float:
    try:
        return float(text or "")
    except ValueError:
        return math.nan


def _curve(columns: Columns, axis: str, y: np.ndarray | None) -> Curve | None:
    """`y` against an axis, averaged down to at most `MAX_POINTS` points. None when no row has both values."""
    x = columns.get(_COLUMNS[axis])
    if x is None or y is None:
        return None
    known_rows = np.flatnonzero(np.isfinite(x) & np.isfinite(y))
    if len(known_rows) == 0:
        return None
    ordered_rows = known_rows[np.argsort(x[known_rows], kind="stable")]
    bins = np.array_split(ordered_rows, min(MAX_POINTS, len(ordered_rows)))
    return Curve(np.array([x[rows].mean() for rows in bins]), np.array([y[rows].mean() for rows in bins]))


def read_curves(folder: Path, min_replay_size: float) -> dict[CurveKey, Curve]:
    """Every curve for which a run has data, by title and horizontal axis.

    Args:
        folder: The run's directory.
        min_replay_size: The inserts made before learning starts, which the samples per insert do not count.
    """
    evaluator = read_columns(folder / "metrics" / "evaluator.csv")
    episodes = read_columns(folder / "metrics" / "episodes.csv")
    learner = read_columns(folder / "metrics" / "learner.csv")
    replay = read_columns(folder / "metrics" / "replay.csv")

    found: dict[CurveKey, Curve | None] = {}
    for axis in _COLUMNS:
        found[EVALUATION, axis] = _curve(evaluator, axis, evaluator.get("return_mean"))
    found["Training return", STEPS] = _curve(episodes, STEPS, episodes.get("episode_return"))
    for name, column in learner.items():
        if name.endswith("loss"):
            found[name, UPDATES] = _curve(learner, UPDATES, column)
    with np.errstate(all="ignore"):
        found["Steps per second", STEPS] = _speed(replay)
        tables = [name.removesuffix("/size") for name in replay if name.endswith("/size")]
        for table in tables:
            found[f"Size of {table}", STEPS] = _curve(replay, STEPS, replay[f"{table}/size"])
        if tables:
            found["Measured samples per insert", STEPS] = _samples_per_insert(replay, tables[0], min_replay_size)
    # An offline run takes no environment steps, so its curves against them would be single points.
    return {key: curve for key, curve in found.items() if curve is not None and (key[1] != STEPS or curve.x.any())}


def _speed(replay: Columns) -> Curve | None:
    if "actor_steps" not in replay or "seconds" not in replay:
        return None
    # The speed between neighbouring rows is mostly noise, so it is measured between rows that lie further apart.
    stride = max(1, len(replay["seconds"]) // _SPEED_POINTS)
    sparse = {name: column[::stride] for name, column in replay.items()}
    steps = np.diff(sparse["actor_steps"], prepend=np.nan)
    seconds = np.diff(sparse["seconds"], prepend=np.nan)
    return _curve(sparse, STEPS, steps / seconds)


def _samples_per_insert(replay: Columns, table: str, min_replay_size: float) -> Curve | None:
    if f"{table}/inserts" not in replay or f"{table}/samples" not in replay:
        return None
    inserts = replay[f"{table}/inserts"] - min_replay_size
    ratio = np.where(inserts > 0, replay[f"{table}/samples"] / inserts, np.nan)
    return _curve(replay, STEPS, ratio)
