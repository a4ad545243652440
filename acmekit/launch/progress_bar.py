"""Shows a run on the terminal, from its status file and its log, whichever process writes them."""

import contextlib
import datetime
import sys
from collections.abc import Iterator

import rich.console
import rich.progress
import rich.text

from acmekit.runs import RunDirectory
from acmekit.runs.status import Progress
from acmekit.system.logs import WARNING_PREFIX, logging_to_file
from acmekit.system.threads import PeriodicTask
from acmekit.system.timers import Interval

_REFRESH_SECONDS = 0.25
_PLAIN_LINE_SECONDS = 10.0
_LONGEST_ESTIMATE_SECONDS = 1e9


@contextlib.contextmanager
def showing_progress(
    directory: RunDirectory, total_steps: int, show_progress: bool, is_offline: bool = False
) -> Iterator[None]:
    """A block in which notices go to the run's log, and are shown with its progress. Warnings are always shown."""
    path = directory.log("run")
    with open(path, "a+", encoding="utf-8", errors="replace") as log, logging_to_file(path):
        is_terminal = sys.stderr is not None and sys.stderr.isatty()
        display = (_Bar if show_progress and is_terminal else _Lines)(total_steps, is_offline)

        def show(is_last: bool = False) -> None:
            with contextlib.suppress(OSError, ValueError):  # A closed pipe is no reason to stop training.
                for line in log.read().splitlines():
                    if show_progress or line.startswith(WARNING_PREFIX):
                        display.say(line)
                if show_progress and (progress := Progress.read(directory)):
                    display.update(progress, is_last)

        following = PeriodicTask("progress", _REFRESH_SECONDS, show)
        try:
            yield
        finally:
            following.close(timeout=None)
            show(is_last=True)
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
        speed = steps / seconds if steps > 0 and seconds > 0 else position / max(progress.train_seconds, 1e-3)
        parts = [f"{position:,}/{self._total_steps:,} {unit}", f"{speed:,.0f} {unit}/s"]
        if progress.episode_return is not None:
            parts.append(f"return {progress.episode_return:,.2f}")
        if progress.eval_return is not None:
            parts.append(f"eval {progress.eval_return:,.2f}")
        if speed and position < self._total_steps:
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
