"""The errors that acmekit reports as a message rather than a traceback."""

import difflib
import traceback
from collections.abc import Iterable
from typing import Any

from acmekit.ownership import is_users_file

__all__ = ["AcmekitError", "Interrupted", "RunError", "UsageError"]


class AcmekitError(Exception):
    """An error whose message names the cause and the way out."""

    exit_status = 1


class UsageError(AcmekitError, ValueError):
    """Input that is refused before training starts."""

    exit_status = 2


class FactoryError(UsageError):
    """A failure to build an environment. If the same factory has worked before, the fault may be temporary."""


class RunError(AcmekitError, RuntimeError):
    """A run that started and could not go on."""


class EnvironmentExited(RunError):
    """An environment's call of `sys.exit`. Like any other crash of an environment, it may not happen again."""


class Interrupted(SystemExit):
    """The exit that `run` raises once it has stopped on a signal, so that the calling script ends too.

    Attributes:
        result: What `run` would have returned for the training done so far.
    """

    def __init__(self, signal_number: int, result: Any, advice: str = "") -> None:
        super().__init__(128 + signal_number)
        self.result = result
        self._advice = advice

    def __str__(self) -> str:
        # A script exits without a word, but a notebook shows this.
        return f"the run has stopped; {self._advice}\n{self.result}"


def suggest(name: str, options: Iterable[str], otherwise: str = "") -> str:
    """A sentence that offers the nearest option, or `otherwise` when none is near."""
    by_lower_case = {option.lower(): option for option in options}
    near = difflib.get_close_matches(name.lower(), by_lower_case)
    if not near:
        return otherwise

    def likeness(option: str) -> tuple[float, int]:
        # A tie goes to the longer run of letters in common, so that "dqm" is answered with "dqn" and not "drq".
        matcher = difflib.SequenceMatcher(None, option, name.lower())
        return matcher.ratio(), matcher.find_longest_match().size

    return f"Did you mean {by_lower_case[max(near, key=likeness)]}?"


def missing_extra(what: str, extra: str) -> UsageError:
    """The error to raise when `what` needs an optional group of dependencies, `extra`, that is not installed."""
    return UsageError(
        f"{what} needs the '{extra}' extra, which is not installed.\n"
        f"In the acmekit checkout, run: pip install '.[{extra}]'"
    )


def one_line(error: BaseException) -> str:
    """A short description of an exception: its type, its message and the place in the user's code that raised it."""
    place = user_place(traceback.extract_tb(error.__traceback__))
    return f"{type(error).__name__}: {error}{place}"


def user_place(frames: traceback.StackSummary) -> str:
    """The innermost place in the user's own code, as in " (env.py, line 3)". Empty when all frames are libraries'."""
    for frame in reversed(frames):
        if is_users_file(frame.filename):
            return f" ({frame.filename}, line {frame.lineno})"
    return ""
