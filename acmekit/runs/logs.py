"""Where acmekit's notices and warnings go.

The destination is a context variable, so runs in different threads of one process each have their own.
"""

import contextlib
import contextvars
import logging
import sys
import threading
from collections.abc import Iterator

from acmekit.runs.directory import RunDirectory
from acmekit.system.notices import fresh_notices

WARNING_PREFIX = "warning: "

_destination = contextvars.ContextVar[logging.Handler | None]("destination", default=None)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """The message, marked if it is a warning."""
        prefix = WARNING_PREFIX if record.levelno >= logging.WARNING else ""
        return prefix + record.getMessage()


class _Router(logging.Handler):
    """Hands each record to the destination of the thread that logs it, and to the root logger's handlers.

    It is attached to acmekit's logger while any thread has a destination.
    """

    def __init__(self) -> None:
        super().__init__()
        self._logger = logging.getLogger("acmekit")
        self._blocks = 0
        self._counting = threading.Lock()
        self._users_level = logging.NOTSET
        self._users_propagate = True

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """A block in which it routes. The last such block to end leaves the logger as the user had set it."""
        logger = self._logger
        with self._counting:
            self._blocks += 1
            if self._blocks == 1:
                self._users_level, self._users_propagate = logger.level, logger.propagate
                logger.setLevel(min(logging.INFO, logger.getEffectiveLevel()))
                logger.propagate = False
                logger.addHandler(self)
        try:
            yield
        finally:
            with self._counting:
                self._blocks -= 1
                if self._blocks == 0:
                    logger.removeHandler(self)
                    logger.setLevel(self._users_level)
                    logger.propagate = self._users_propagate

    def emit(self, record: logging.LogRecord) -> None:
        """Passes a record on."""
        destination = _destination.get()
        if destination and record.levelno >= logging.INFO:
            destination.handle(record)
        if not self._users_propagate or record.levelno < (self._users_level or logging.root.level):
            return
        if destination:  # The terminal would show it a second time.
            handlers = [handler for handler in logging.root.handlers if not _writes_to_terminal(handler)]
        else:
            handlers = logging.root.handlers or list(filter(None, [logging.lastResort]))
        for handler in handlers:
            if record.levelno >= handler.level:
                handler.handle(record)


def _writes_to_terminal(handler: logging.Handler) -> bool:
    stream = getattr(getattr(handler, "python_handler", handler), "stream", None)  # absl's handler wraps another.
    return stream in (sys.stderr, sys.stdout, sys.__stderr__, sys.__stdout__)


_ROUTER = _Router()


class _Waiting(logging.Handler):
    """Keeps the records of a run that has no log yet."""

    def __init__(self) -> None:
        super().__init__()
        self._records: list[logging.LogRecord] = []

    def emit(self, record: logging.LogRecord) -> None:
        """Keeps a record."""
        self._records.append(record)

    def take(self) -> list[logging.LogRecord]:
        """The records so far, which it then forgets."""
        records, self._records = self._records, []
        return records


@contextlib.contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    """A block in which the notices and warnings of this thread, and of those that we start in it, go to `handler`."""
    handler.setFormatter(_Formatter())
    token = _destination.set(handler)
    try:
        with _ROUTER.attached():
            yield
    finally:
        _destination.reset(token)
        with contextlib.suppress(OSError):
            handler.close()


@contextlib.contextmanager
def notices_of_one_run() -> Iterator[None]:
    """A block for a run and the checks before it, whose notices wait until `logging_to_run` opens its log.

    If that never happens, as when the run is refused, its warnings go to standard error.
    """
    waiting = _Waiting()
    try:
        with fresh_notices(), logging_to(waiting):
            yield
    finally:
        for record in waiting.take():
            if record.levelno >= logging.WARNING:
                with contextlib.suppress(OSError):
                    print(waiting.format(record), file=sys.stderr)


def logging_to_run(directory: RunDirectory) -> contextlib.AbstractContextManager[None]:
    """A block in which they go to the run's logs/run.log, which all of its processes share."""
    handler = logging.FileHandler(directory.log("run"), encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(_Formatter())
    earlier = _destination.get()
    if isinstance(earlier, _Waiting):
        for record in earlier.take():
            handler.handle(record)
    return logging_to(handler)
