"""Metrics as one CSV file for each label, and for TensorBoard."""

import contextlib
import csv
import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np

from acmekit.runs import files
from acmekit.runs.tensorboard import TensorBoardWriter
from acmekit.system.timers import Interval, StepInterval

MAX_COLUMNS = 512
_BLOCK_BYTES = 2**16
_COUNTS = ("actor_steps", "learner_steps", "seconds")
# Short episodes end thousands of times a second. The CSV file has them all.
_TENSORBOARD_SECONDS = 0.1
# TensorBoard stores float32.
_TENSORBOARD_LIMIT = 3e38


class Charts(Protocol):
    """A place that draws metrics as the run goes on, such as TensorBoard."""

    def add(self, step: int, scalars: dict[str, float]) -> None:
        """Adds a point at `step` to the chart of each scalar, by its name."""

    def flush(self) -> None:
        """Writes out what has been added."""

    def close(self) -> None:
        """Writes out the rest."""


class Metrics:
    """The writer of a run's metrics. Each label, such as "learner", has a CSV file and a group of TensorBoard charts.

    It continues the files that are already there, after rewinding them: rows later than the given counts are dropped,
    since a resumed run does that work again.

    Args:
        folder: The run's directory.
        actor_steps: The environment steps from which the run continues.
        learner_steps: The gradient updates from which the run continues. With neither, no row is kept.
        is_offline: Whether TensorBoard's charts are against updates, in place of environment steps.
        chart_every: The steps after which an episode is charted, however little time has passed. With 0, none.
        more_charts: Given the same points as TensorBoard, and closed with it.
    """

    def __init__(
        self,
        folder: Path,
        actor_steps: int = 0,
        learner_steps: int = 0,
        is_offline: bool = False,
        chart_every: int = 0,
        more_charts: Sequence[Charts] = (),
    ) -> None:
        self._folder = folder / "metrics"
        self._folder.mkdir(exist_ok=True)
        self._tables = {path.stem: _Table(path) for path in self._folder.glob("*.csv")}
        for table in self._tables.values():
            table.rewind(actor_steps, learner_steps)
        start = learner_steps if is_offline else actor_steps
        self._charts: list[Charts] = [TensorBoardWriter(folder / "tensorboard", start + 1), *more_charts]
        self._axis = "learner_steps" if is_offline else "actor_steps"
        self._episode_seconds = Interval(_TENSORBOARD_SECONDS, starts_due=True)
        self._episode_steps = StepInterval(chart_every, start)

    def last_row(self, label: str) -> dict[str, str] | None:
        """The last row that the rewind kept for this label, or None if it kept none. Later writes do not change it."""
        table = self._tables.get(_file_stem(label))
        return None if table is None else table.last_kept_row

    def write(self, label: str, values: Mapping[str, object]) -> None:
        """Adds a row, which reaches its file at the next `flush`.

        Args:
            label: Which file the row belongs to.
            values: The row, which must include `actor_steps` and `learner_steps`. Only single numbers are kept.
        """
        numbers: dict[str, Any] = {}
        for name, value in values.items():
            number = as_number(value)
            if number is not None:
                numbers[as_text(name)] = number
        label = _file_stem(label)
        if label not in self._tables:
            self._tables[label] = _Table(self._folder / f"{label}.csv")
        self._tables[label].append(numbers)

        step = numbers[self._axis]
        if label == "episodes" and not (self._episode_steps.is_due(step) or self._episode_seconds.is_due()):
            return
        scalars = {}
        for name, number in numbers.items():
            if name not in _COUNTS and abs(number) < _TENSORBOARD_LIMIT:
                scalars[f"{label}/{name}"] = number
        for charts in self._charts:
            charts.add(step, scalars)

    def flush(self) -> None:
        """Writes the waiting rows to their files."""
        for table in self._tables.values():
            table.flush()
        for charts in self._charts:
            charts.flush()

    def close(self) -> None:
        """Writes the waiting rows, and closes the charts even if that fails."""
        with contextlib.ExitStack() as closing:
            for charts in self._charts:
                closing.callback(charts.close)
            self.flush()


def read_rows(path: Path) -> list[dict[str, str]]:
    """The rows of a metrics file, without a last one that a kill cut short. A missing file has none."""
    if not path.exists():
        return []
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    whole_lines = text[: text.rfind("\n") + 1]
    return list(csv.DictReader(io.StringIO(whole_lines.replace("\0", ""))))


class _Table:
    """One CSV file, which gains a column whenever a row brings a new name. It is never read into memory whole."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._columns: list[str] = []
        self._unwritten: list[dict[str, float]] = []
        self.last_kept_row: dict[str, str] | None = None

    def rewind(self, actor_steps: int, learner_steps: int) -> None:
        """Cuts the file off after the last row that is no later than these counts. Rows are in order of time."""

        def is_kept(row: dict[str, str]) -> bool:
            steps = row.get("actor_steps", "")
            updates = row.get("learner_steps", "")
            if not (steps.isdecimal() and updates.isdecimal()):
                return False
            return (int(steps), int(updates)) <= (actor_steps, learner_steps)

        if actor_steps or learner_steps:
            with open(self._path, "r+b") as file:
                self._columns = _cells(file.readline())
                for line, end in _lines_from_the_end(file):
                    row = dict(zip(self._columns, _cells(line), strict=False))
                    if is_kept(row):
                        self.last_kept_row = {name: row.get(name, "") for name in self._columns}
                        file.truncate(end)
                        return
        self._columns = list(_COUNTS)
        files.write_atomically(self._path, _text(self._columns, [], header=True))

    def append(self, row: dict[str, float]) -> None:
        """Holds a row until the next `flush`."""
        self._unwritten.append(row)

    def flush(self) -> None:
        """Adds the waiting rows to the file. If they bring new columns, the whole file is written again."""
        rows = self._unwritten
        self._unwritten = []
        names = list(self._columns)
        for row in rows:
            names.extend(row)
        columns = list(dict.fromkeys(names))[:MAX_COLUMNS]
        if len(columns) > len(self._columns):
            self._widen(columns)
        if rows:
            with open(self._path, "ab") as file:
                file.write(_text(self._columns, rows))

    def _widen(self, columns: list[str]) -> None:
        """Replaces the file by a copy that has these columns, with the new ones empty."""
        line_end = b"," * (len(columns) - len(self._columns)) + b"\n"
        partial = self._path.with_name(f".{self._path.name}.partial")
        try:
            with open(self._path, "a+b") as old, open(partial, "wb") as new:
                old.seek(0)
                old.readline()
                new.write(_text(columns, [], header=True))
                while block := old.read(_BLOCK_BYTES):
                    new.write(block.replace(b"\r", b"").replace(b"\n", line_end))
                new.flush()
                os.fsync(new.fileno())
            partial.replace(self._path)
        finally:
            partial.unlink(missing_ok=True)
        self._columns = columns


def _text(columns: list[str], rows: Iterable[Mapping[str, object]], header: bool = False) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, extrasaction="ignore", lineterminator="\n")
    if header:
        writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode(errors="replace")


def _cells(line: bytes) -> list[str]:
    """The cells of one line, or none if it is too damaged to have any."""
    text = line.replace(b"\0", b"").decode("utf-8-sig", errors="replace")
    try:
        return next(csv.reader([text]), [])
    except csv.Error:
        return []


def _lines_from_the_end(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Each line but the header, from last to first, with the offset after it. One that a kill cut short is left out."""
    start = end = file.seek(0, os.SEEK_END)
    unread = b""  # What lies between `start` and `end`.
    while start:
        size = min(start, _BLOCK_BYTES)
        start = file.seek(start - size)
        unread, *lines = (file.read(size) + unread).splitlines(keepends=True)
        for line in reversed(lines):
            if line.endswith(b"\n"):
                yield line, end
            end -= len(line)


def _file_stem(label: str) -> str:
    if label.isalnum():
        return label
    return "".join(letter if letter.isalnum() else "_" for letter in label)


def as_number(value: Any) -> float | None:
    """The value as a Python number, or None unless it is a single number or boolean."""
    if type(value) in (int, float):
        return value
    is_array_or_bool = hasattr(value, "dtype") or isinstance(value, bool)
    if not is_array_or_bool or np.size(value) != 1:
        return None
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        return None
    return array.item() + 0  # The addition turns a boolean into 0 or 1.


def as_text(name: object) -> str:
    """A name made safe for a CSV cell: on one line, and after an apostrophe if it starts like a formula.

    Names come from users' environments, and a spreadsheet would run a formula.
    """
    text = " ".join(str(name).split())
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text
