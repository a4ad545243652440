"""Warnings that are given once in a run, however often their cause recurs."""

import contextlib
import contextvars
import logging
from collections.abc import Iterator

_GIVEN_OUTSIDE_RUNS: set[str] = set()
_given = contextvars.ContextVar("given", default=_GIVEN_OUTSIDE_RUNS)


def warn_once(logger: logging.Logger, message: str, *arguments: object) -> None:
    """Logs a warning, unless this run has had one with the same `message`. The `arguments` fill its `%s` places."""
    given = _given.get()
    if message not in given:
        given.add(message)
        logger.warning(message, *arguments)


@contextlib.contextmanager
def fresh_notices() -> Iterator[None]:
    """A block, such as one run, in which no warning has been given yet."""
    token = _given.set(set())
    try:
        yield
    finally:
        _given.reset(token)
