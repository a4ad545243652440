"""Metrics as one CSV file for each label, and for TensorBoard."""

import csv
import io
import math
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from acmekit.runs import files
from acmekit.runs.tensorboard import TensorBoardWriter

MAX_COLUMNS = 512
_COUNTS = ("actor_steps", "learner_steps", "seconds")
# Short episodes end thousands of times a second. The CSV file has them all.
_TENSORBOARD_SECONDS = 0.1


class Metrics:
    """Continues the files under `folder` from `actor_steps` and `learner_steps`, dropping any later rows."""

    def __init__(self, folder: Path, actor_steps: int = 0, learner_steps: int = 0) -> None:
        self._folder = folder / "metrics"
        self._folder.mkdir(exist_ok=True)
        self._tables = {path.stem: _Table(path) for path in self._folder.glob("*.csv")}
        for table in self._tables.values():
            table.rewind(actor_steps, learner_steps)
        self._board = TensorBoardWriter(folder / "tensorboard", actor_steps + 1)
        self._drawn: dict[str, float] = {}

    def write(self, label: str, values: Mapping[str, Any]) -> None:
        """Adds a row of the values that are single numbers. They must include `actor_steps` and `learner_steps`."""
        numbers = {as_text(name): number for name, value in values.items() if (number := _number(value)) is not None}
        label = "".join(letter if letter.isalnum() else "_" for letter in label)
        if label not in self._tables:
            self._tables[label] = _Table(self._folder / f"{label}.csv")
        self._tables[label].append(numbers)
        if label != "episodes" or time.monotonic() - self._drawn.get(label, -math.inf) > _TENSORBOARD_SECONDS:
            self._drawn[label] = time.monotonic()
            shown = {name: number for name, number in numbers.items() if name not in _COUNTS and abs(number) < 3e38}
            self._board.add(numbers["actor_steps"], {f"{label}/{name}": number for name, number in shown.items()})

    def flush(self) -> None:
        for table in self._tables.values():
            table.flush()
        self._board.flush()

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self._board.close()


def read_rows(path: Path) -> list[dict[str, str]]:
    """The rows of a metrics file, without a last one that a kill cut short."""
    text = path.read_text(encoding="utf-8-sig", errors="replace") if path.exists() else ""
    return list(csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1].replace("\0", ""))))


class _Table:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._columns: dict[str, None] = {}
        self._unwritten: list[dict[str, Any]] = []

    def rewind(self, actor_steps: int, learner_steps: int) -> None:
        def is_kept(row: dict[str, str]) -> bool:
            steps, updates = (row.get(name) or "" for name in _COUNTS[:2])
            return (
                steps.isdecimal() and updates.isdecimal() and (int(steps), int(updates)) <= (actor_steps, learner_steps)
            )

        rows = [row for row in read_rows(self._path) if is_kept(row)] if actor_steps else []
        self._columns = dict.fromkeys(name for name in (rows[0] if rows else _COUNTS) if name is not None)
        files.write_atomically(self._path, self._text(rows, header=True))

    def append(self, row: dict[str, Any]) -> None:
        self._unwritten.append(row)

    def flush(self) -> None:
        rows, self._unwritten = self._unwritten, []
        names = list(dict.fromkeys([*self._columns, *(name for row in rows for name in row)]))[:MAX_COLUMNS]
        if len(names) > len(self._columns):
            self._columns = dict.fromkeys(names)
            files.write_atomically(self._path, self._text([*read_rows(self._path), *rows], header=True))
        elif rows:
            with open(self._path, "ab") as file:
                file.write(self._text(rows))

    def _text(self, rows: Iterable[dict[str, Any]], header: bool = False) -> bytes:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(self._columns), extrasaction="ignore", lineterminator="\n")
        if header:
            writer.writeheader()
        writer.writerows(rows)
        return text.getvalue().encode(errors="replace")


def _number(value: Any) -> Any:
    if type(value) in (int, float):
        return value
    is_number = hasattr(value, "dtype") or isinstance(value, bool)
    return (
        np.asarray(value).item() + 0
        if is_number and np.size(value) == 1 and np.asarray(value).dtype.kind in "biuf"
        else None
    )


def as_text(name: Any) -> str:
    """Names come from users' environments, and a spreadsheet would run one that starts like a formula."""
    name = " ".join(str(name).split())
    return f"'{name}" if name.startswith(("=", "+", "-", "@")) else name
