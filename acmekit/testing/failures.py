"""How a failed check points at the user's code. It may come from a wrong result, and so have no traceback."""

import contextlib
import inspect
import re
import traceback
from collections.abc import Iterator

from acmekit.builders import WrapperBuilder
from acmekit.errors import AcmekitError, one_line, user_place


class CheckFailed(AcmekitError, AssertionError):
    """A builder breaks its contract. The message starts with the method at fault."""


@contextlib.contextmanager
def blaming(method: str) -> Iterator[None]:
    """A block whose errors become a `CheckFailed` that starts with the name of this method."""
    try:
        yield
    except CheckFailed:
        raise
    except Exception as error:
        raise CheckFailed(f"{method}: {error if isinstance(error, AcmekitError) else one_line(error)}") from error


@contextlib.contextmanager
def naming_definitions(builder: object) -> Iterator[None]:
    """A block whose `CheckFailed`, unless it names a line already, says where the user defined the methods at fault."""
    try:
        yield
    except CheckFailed as failure:
        message = str(failure)
        if not re.search(r"\.py, line \d+\)", message):
            definitions = [found for name in _methods_blamed(message) for found in _definitions(builder, name)]
            if definitions:
                failure.args = (f"{message}\nSee {' and '.join(definitions)}.",)
        raise


def _methods_blamed(message: str) -> list[str]:
    """The builder's methods that a failure names before its colon, and those that make what it names there."""
    culprits = message.partition(":")[0]
    names = re.findall(r"make_\w+", culprits)
    if "make_learner" in names:
        names += ["make_parts", "make_loss"]
    if "the learner's" in culprits:
        names.append("make_learner")
    return names


def _definitions(builder: object, name: str) -> Iterator[str]:
    """Each definition of a method in the user's own code, in a builder and in those that it wraps."""
    method = getattr(builder, name, None)
    if code := getattr(method and inspect.unwrap(method), "__code__", None):
        frame = traceback.FrameSummary(code.co_filename, code.co_firstlineno, name)
        if place := user_place(traceback.StackSummary([frame])):
            yield name + place
    if isinstance(builder, WrapperBuilder):
        yield from _definitions(builder.builder, name)
