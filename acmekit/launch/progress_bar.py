"""Shows a run, or several seeds, on the terminal, from status files and logs, whichever process writes them."""

import contextlib
import datetime
import logging
import statistics
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TextIO

import rich.console
import rich.progress
import rich.text

from acmekit.runs import RunDirectory
from acmekit.runs.status import Progress
from acmekit.system.logs import WARNING_PREFIX, logging_to_file, passing_backlog_to
from acmekit.system.threads import PeriodicTask
from acmekit.system.timers import Interval

_REFRESH_SECONDS = 0.25
_STATUS_FILES_PER_SECOND = 50
_PLAIN_LINE_SECONDS = 10.0
_LONGEST_ESTIMATE_SECONDS = 1e9


@contextlib.contextmanager
def showing_progress(
    directory: RunDirectory, total_steps: int, show_progress: bool, is_offline: bool = False
) -> Iterator[None]:
    """A block in which notices go to the run's log, and are shown with its progress. Warnings are always shown."""
    path = directory.log("run")
    with open(path, "a+", encoding="utf-8", errors="replace") as log, logging_to_file(path):
        display = _make_display(total_steps, show_progress, is_offline)

        def show(is_last: bool) -> None:
            for line in log.read().splitlines():
                if show_progress or line.startswith(WARNING_PREFIX):
                    display.say(line)
            if show_progress and (progress := Progress.read(directory)):
                display.update(progress, is_last)

        with _refreshing(display, show, _REFRESH_SECONDS):
            yield


@contextlib.contextmanager
def showing_seeds(count: int, steps_each: int, show_progress: bool) -> Iterator["SeedsDisplay"]:
    """A block in which the seeds of one program have one display, to which the notices of this thread go."""
    display = _make_display(count * steps_each, show_progress, is_offline=False)
    seeds = SeedsDisplay(display, show_progress)
    seconds = max(_REFRESH_SECONDS, count / _STATUS_FILES_PER_SECOND)
    with _refreshing(display, seeds.show, seconds), passing_backlog_to(seeds):
        yield seeds


class SeedsDisplay(logging.Handler):
    """Shows the sum of several runs' steps, their mean returns, and each warning once.

    As a handler, it is given the notices that concern all of the runs. It shows those, and adds them to every log.
    """

    def __init__(self, display: "_Lines", show_progress: bool) -> None:
        super().__init__()
        self._display = display
        self._show_progress = show_progress
        self._directories: list[RunDirectory] = []
        self._logs: dict[RunDirectory, TextIO] = {}
        self._shared_lines: list[str] = []
        self._shown_lines: set[str] = set()
        self._logs_lock = threading.Lock()

    def emit(self, record: logging.LogRecord) -> None:
        line = self.format(record)
        with self._logs_lock, contextlib.suppress(OSError, ValueError):
            self._shared_lines.append(line)
            self._shown_lines.update(line.splitlines())
            for directory in self._logs:
                _append(directory, [line])
            if self._show_progress or record.levelno >= logging.WARNING:
                self._display.say(line)

    @contextlib.contextmanager
    def following(self, directory: RunDirectory) -> Iterator[None]:
        """A block in which this run's log is read. The log begins with the shared notices so far."""
        _append(directory, self._shared_lines)
        with open(directory.log("run"), "a+", encoding="utf-8", errors="replace") as log:
            with self._logs_lock:
                self._directories.append(directory)
                self._logs[directory] = log
            try:
                yield
            finally:
                with self._logs_lock, contextlib.suppress(OSError, ValueError):
                    self._show_warnings(directory, self._logs.pop(directory))

    def show(self, is_last: bool) -> None:
        """Shows new warnings, and the progress."""
        with self._logs_lock:
            for directory, log in self._logs.items():
                self._show_warnings(directory, log)
        if self._show_progress:
            statuses = [status for status in map(Progress.read, self._directories) if status]
            # Until every resumed run has said where it stands, the sum would jump, and give a wrong speed.
            if statuses and (is_last or len(statuses) == len(self._directories)):
                self._display.update(_pooled(statuses), is_last)

    def _show_warnings(self, directory: RunDirectory, log: TextIO) -> None:
        for line in log.read().splitlines():
            if line.startswith(WARNING_PREFIX) and line not in self._shown_lines:
                self._shown_lines.add(line)
                self._display.say(f"{WARNING_PREFIX}{directory.path.name}: {line.removeprefix(WARNING_PREFIX)}")


def _append(directory: RunDirectory, lines: Iterable[str]) -> None:
    with open(directory.log("run"), "a", encoding="utf-8", errors="backslashreplace") as log:
        log.writelines(f"{line}\n" for line in lines)


def _pooled(statuses: Sequence[Progress]) -> Progress:
    """The progress of runs that train at the same time, as that of one."""

    def mean(values: Iterable[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return statistics.fmean(known) if known else None

    return Progress(
        actor_steps=sum(status.actor_steps for status in statuses),
        train_seconds=max(status.train_seconds for status in statuses),
        episode_return=mean(status.episode_return for status in statuses),
        eval_return=mean(status.eval_return for status in statuses),
    )


def _make_display(total_steps: int, show_progress: bool, is_offline: bool) -> "_Lines":
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    return (_Bar if show_progress and is_terminal else _Lines)(total_steps, is_offline)


@contextlib.contextmanager
def _refreshing(display: "_Lines", show: Callable[[bool], None], seconds: float) -> Iterator[None]:
    """A block in which `show(False)` is called this often. It ends with `show(True)`, and closes the display."""

    def refresh(is_last: bool = False) -> None:
        with contextlib.suppress(OSError, ValueError):  # A closed pipe is no reason to stop training.
            show(is_last)

    following = PeriodicTask("progress", seconds, refresh)
    try:
        yield
    finally:
        following.close(timeout=None)
        refresh(is_last=True)
        with contextlib.suppress(OSError, ValueError):
            display.close()


class _Lines:
    """Progress as a line every ten seconds, for a file or a pipe."""

    def __init__(self, total_steps: int, is_offline: bool) -> None:
        self._total_steps = total_steps
        self._is_offline = is_offline
        self._interval = Interval(_PLAIN_LINE_SECONDS)
        self._first: Progress | None = None

    def say(self, line: str) -> None:
        """Shows a notice."""
        print(line, file=sys.stderr, flush=True)

    def update(self, progress: Progress, is_last: bool) -> None:
        """Shows the progress, if that is due."""
        text = self._describe(progress)
        if self._position(progress) and (is_last or self._interval.is_due()):
            self.say(text)

    def _position(self, progress: Progress) -> int:
        return progress.counts().position(self._is_offline)

    def _describe(self, progress: Progress) -> str:
        self._first = self._first or progress
        position, unit = self._position(progress), "updates" if self._is_offline else "steps"
        steps = position - self._position(self._first)
        seconds = progress.train_seconds - self._first.train_seconds
        is_timed = steps > 0 and seconds > 0  # The time before the first report is mostly compiling.
        speed = steps / seconds if is_timed else position / max(progress.train_seconds, 1e-3)
        parts = [f"{position:,}/{self._total_steps:,} {unit}", f"{speed:,.0f} {unit}/s"]
        if progress.episode_return is not None:
            parts.append(f"return {progress.episode_return:,.2f}")
        if progress.eval_return is not None:
            parts.append(f"eval {progress.eval_return:,.2f}")
        if "better_half_action_error" in progress.eval_metrics:
            parts.append(f"held-out error {progress.eval_metrics['action_error']:.2%}")
        if is_timed and position < self._total_steps:
            left = min((self._total_steps - position) / speed, _LONGEST_ESTIMATE_SECONDS)
            parts.append(f"{datetime.timedelta(seconds=round(left))} left")
        return "  ".join(parts)

    def close(self) -> None:
        """Leaves the terminal as it was."""


class _Bar(_Lines):
    """Progress as a bar, for a terminal."""

    def __init__(self, total_steps: int, is_offline: bool) -> None:
        super().__init__(total_steps, is_offline)
        columns = rich.progress.BarColumn(20), rich.progress.TextColumn("{task.description}", markup=False)
        console = rich.console.Console(stderr=True)
        self._bar = rich.progress.Progress(*columns, console=console, auto_refresh=False, redirect_stderr=False)
        self._task = self._bar.add_task("starting", total=total_steps)
        self._bar.start()

    def say(self, line: str) -> None:
        """Shows a notice above the bar."""
        self._bar.console.print(rich.text.Text(line), soft_wrap=True)

    def update(self, progress: Progress, is_last: bool) -> None:
        """Draws the bar again."""
        self._bar.update(
            self._task, completed=self._position(progress), description=self._describe(progress), refresh=True
        )

    def close(self) -> None:
        """Leaves the terminal as it was."""
        self._bar.stop()
