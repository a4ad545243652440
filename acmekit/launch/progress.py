"""Shows a run on the terminal, from its status file and its log, whichever process writes them."""

import contextlib
import datetime
import logging
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import rich.console
import rich.progress
import rich.text

from acmekit.runs import RunDirectory

_PLAIN_LINE_SECONDS = 10.0


class Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


@contextlib.contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    """Sends acmekit's notices and warnings to this handler alone."""
    logger = logging.getLogger("acmekit")
    before = logger.level, logger.propagate, logger.handlers
    handler.setFormatter(Formatter())
    logger.setLevel(logging.INFO)
    logger.propagate, logger.handlers = False, [handler]
    try:
        yield
    finally:
        logger.setLevel(before[0])
        logger.propagate, logger.handlers = before[1:]
        with contextlib.suppress(OSError):
            handler.close()


def logging_to_run(directory: RunDirectory) -> Any:
    return logging_to(logging.FileHandler(directory.log("run"), encoding="utf-8", errors="backslashreplace"))


@contextlib.contextmanager
def monitor(directory: RunDirectory, total: int, show_progress: bool) -> Iterator[None]:
    ended = threading.Event()
    with open(directory.log("run"), "a+", encoding="utf-8", errors="replace") as log, logging_to_run(directory):
        display = _Bar(total) if show_progress and sys.stderr.isatty() else _Lines(total, show_progress)

        def show(is_last: bool) -> None:
            with contextlib.suppress(OSError, ValueError):  # A closed pipe is no reason to stop training.
                for line in log.read().splitlines():
                    if show_progress or line.startswith("warning"):
                        display.say(line)
                if status := directory.read("status"):
                    display.update(status, is_last)

        def follow() -> None:
            while not ended.wait(0.25):
                show(is_last=False)

        thread = threading.Thread(target=follow, name="acmekit-monitor", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
            show(is_last=True)
            display.close()


class _Lines:
    def __init__(self, total: int, show_progress: bool = True) -> None:
        self._total, self._shows = total, show_progress
        self._due = time.monotonic() + _PLAIN_LINE_SECONDS
        self._first: dict[str, Any] | None = None

    def say(self, line: str) -> None:
        print(line, file=sys.stderr, flush=True)

    def update(self, status: dict[str, Any], is_last: bool) -> None:
        text = self._describe(status)
        if self._shows and status["actor_steps"] and (is_last or time.monotonic() >= self._due):
            self._due = time.monotonic() + _PLAIN_LINE_SECONDS
            self.say(text)

    def _describe(self, status: dict[str, Any]) -> str:
        self._first = self._first or status
        steps, seconds = (status[name] - self._first[name] for name in ("actor_steps", "train_seconds"))
        speed = steps / seconds if steps > 0 and seconds > 0 else status["steps_per_second"]
        parts = [f"{status['actor_steps']:,}/{self._total:,} steps", f"{speed:,.0f} steps/s"]
        for label, name in (("return", "episode_return"), ("eval", "eval_return")):
            if status[name] is not None:
                parts.append(f"{label} {status[name]:,.2f}")
        if speed and status["actor_steps"] < self._total:
            left = min((self._total - status["actor_steps"]) / speed, 1e9)
            parts.append(f"{datetime.timedelta(seconds=round(left))} left")
        return "  ".join(parts)

    def close(self) -> None:
        pass


class _Bar(_Lines):
    def __init__(self, total: int) -> None:
        super().__init__(total)
        columns = rich.progress.BarColumn(20), rich.progress.TextColumn("{task.description}", markup=False)
        console = rich.console.Console(stderr=True)
        self._bar = rich.progress.Progress(*columns, console=console, auto_refresh=False, redirect_stderr=False)
        self._task = self._bar.add_task("starting", total=total)
        self._bar.start()

    def say(self, line: str) -> None:
        self._bar.console.print(rich.text.Text(line), soft_wrap=True)

    def update(self, status: dict[str, Any], is_last: bool) -> None:
        self._bar.update(self._task, completed=status["actor_steps"], description=self._describe(status), refresh=True)

    def close(self) -> None:
        self._bar.stop()
