"""A run's metrics files as tables of arrays."""

import array
import csv
import io
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from acmekit.types import Counts

Columns = dict[str, np.ndarray]
"""One table: an array for each column, all of one length."""


def metrics_files(folder: Path) -> Iterator[tuple[str, bytes]]:
    """The name and the content of each table of the run in this folder."""
    for path in sorted(folder.glob("metrics/*.csv")):
        yield path.stem, path.read_bytes()


def parse_columns(content: bytes) -> Columns:
    """The columns of a metrics file, with NaN where a row has no number. The counts of steps and updates are integers.

    A last row that is still being written is left out.
    """
    file = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig", errors="replace")
    rows = filter(None, csv.reader(line.replace("\0", "") for line in file if line.endswith("\n")))
    names = next(rows, [])
    values = array.array("d")
    for row in rows:
        cells = row[: len(names)] + [""] * (len(names) - len(row))
        values.extend(map(_number, cells))
    columns = {name: np.array(values[index :: len(names)]) for index, name in enumerate(names)}
    for name in Counts._fields:
        if name in columns and np.isfinite(columns[name]).all():
            columns[name] = columns[name].astype(np.int64)
    return columns


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
