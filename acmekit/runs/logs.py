"""Where acmekit's notices and warnings go."""

import contextlib
import logging
from collections.abc import Iterator

from acmekit.runs.directory import RunDirectory

WARNING_PREFIX = "warning: "


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """The message, marked if it is a warning."""
        prefix = WARNING_PREFIX if record.levelno >= logging.WARNING else ""
        return prefix + record.getMessage()


@contextlib.contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    """A block in which acmekit's notices and warnings go to this handler alone."""
    logger = logging.getLogger("acmekit")
    level, propagate, handlers = logger.level, logger.propagate, logger.handlers
    handler.setFormatter(_Formatter())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.handlers = [handler]
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.propagate = propagate
        logger.handlers = handlers
        with contextlib.suppress(OSError):
            handler.close()


def logging_to_run(directory: RunDirectory) -> contextlib.AbstractContextManager[None]:
    """A block in which they go to the run's logs/run.log, which all of its processes share."""
    return logging_to(logging.FileHandler(directory.log("run"), encoding="utf-8", errors="backslashreplace"))
