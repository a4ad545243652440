"""What a run's metrics files say, as curves."""

import array
import collections
import csv
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

MAX_POINTS = 100
STEPS, UPDATES, SECONDS = "environment steps", "gradient updates", "seconds"
EVALUATION = "Evaluation return"
_COLUMNS = {STEPS: "actor_steps", UPDATES: "learner_steps", SECONDS: "seconds"}

Columns = dict[str, np.ndarray]


class Curve(NamedTuple):
    x: np.ndarray
    y: np.ndarray


def read_columns(path: Path) -> Columns:
    """NaN where a row has no number. A last row that is still being written is left out."""
    values: dict[str, array.array[float]] = collections.defaultdict(lambda: array.array("d"))
    if path.is_file():
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            for row in csv.DictReader(line.replace("\0", "") for line in file if line.endswith("\n")):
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
    """Long series are averaged down to `MAX_POINTS`."""
    x = columns.get(_COLUMNS[axis])
    if x is None or y is None or not (is_known := np.isfinite(x) & np.isfinite(y)).any():
        return None
    order = np.argsort(x[is_known], kind="stable")
    parts = np.array_split(np.flatnonzero(is_known)[order], min(MAX_POINTS, len(order)))
    return Curve(*(np.array([each[part].mean() for part in parts]) for each in (x, y)))


def read_curves(folder: Path, min_replay_size: float) -> dict[tuple[str, str], Curve]:
    """By title and horizontal axis."""
    evaluator, episodes, learner, replay = (
        read_columns(folder / "metrics" / f"{label}.csv") for label in ("evaluator", "episodes", "learner", "replay")
    )
    found = {(EVALUATION, axis): _curve(evaluator, axis, evaluator.get("return_mean")) for axis in _COLUMNS}
    found["Training return", STEPS] = _curve(episodes, STEPS, episodes.get("episode_return"))
    found |= {(name, UPDATES): _curve(learner, UPDATES, learner[name]) for name in learner if name.endswith("loss")}
    with np.errstate(all="ignore"):
        if {"actor_steps", "seconds"} <= replay.keys():
            sparse = {name: column[:: max(1, len(column) // 30)] for name, column in replay.items()}
            steps, seconds = (np.diff(sparse[name], prepend=np.nan) for name in ("actor_steps", "seconds"))
            found["Steps per second", STEPS] = _curve(sparse, STEPS, steps / seconds)
        tables = [name.removesuffix("/size") for name in replay if name.endswith("/size")]
        for table in tables:
            found[f"Size of {table}", STEPS] = _curve(replay, STEPS, replay[f"{table}/size"])
        if tables and {f"{tables[0]}/inserts", f"{tables[0]}/samples"} <= replay.keys():
            inserts = replay[f"{tables[0]}/inserts"] - min_replay_size
            ratio = np.where(inserts > 0, replay[f"{tables[0]}/samples"] / inserts, np.nan)
            found["Measured samples per insert", STEPS] = _curve(replay, STEPS, ratio)
    return {key: curve for key, curve in found.items() if curve is not None}
