"""A function or class with its arguments, as text: `module:Name(key=value, ...)`."""

import ast
import functools
from collections.abc import Callable
from typing import Any

from acmekit import references
from acmekit.config_files.reading import guess_type
from acmekit.errors import UsageError

MAX_LENGTH = 10_000


def resolve_call(text: str, what: str) -> Callable[..., Any]:
    """The function or class that the text names, as a partial if it has arguments. Its module or file is imported.

    Args:
        text: `package.module:name` or `file.py:name`, and perhaps named arguments in brackets.
        what: What an error message calls it.
    """
    if len(text) > MAX_LENGTH:
        raise UsageError(f"the {what} has over {MAX_LENGTH:,} characters.\nPut its arguments into a function of yours.")
    where, colon, rest = text.strip().partition(":")
    name, bracket, arguments = rest.partition("(")
    if not (where and colon and name.strip().isidentifier()):
        raise UsageError(
            f"cannot read the {what} {text!r:.120}.\n"
            "Write package.module:name or file.py:name, and with arguments 'module:name(key=value, ...)' in quotes."
        )
    function = references.resolve(f"{where}:{name.strip()}")
    if not callable(function):
        raise UsageError(f"the {what} {where}:{name} is {function!r:.80}.\nName a function or a class.")
    try:
        keywords = _keywords(bracket + arguments) if bracket else {}
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise UsageError(
            f"cannot read the arguments of the {what} {text!r:.120}.\n"
            f"Name each one, and give it a number, text in quotes or a list of these, as in {name}(size=4, mode='rgb')."
        ) from None
    return functools.partial(function, **keywords) if keywords else function


def _keywords(bracketed: str) -> dict[str, object]:
    """The arguments in `(key=value, ...)`. Nothing is run. A bare word is read as after --env-arg."""
    call = ast.parse(f"function{bracketed}", mode="eval").body
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)) or call.args:
        raise ValueError(bracketed)
    keywords = {}
    for keyword in call.keywords:
        if keyword.arg is None or keyword.arg in keywords:
            raise ValueError(bracketed)
        value = keyword.value
        keywords[keyword.arg] = guess_type(value.id) if isinstance(value, ast.Name) else ast.literal_eval(value)
    return keywords
