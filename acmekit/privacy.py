"""Keeps the arguments of environments, wrappers and networks out of the files that people share.

Any text may be a secret, whatever its name. Only a run's private config.json holds it, and everywhere else a tag stands
in for it. A value that is written `env:NAME` is stored nowhere, and is read from that variable when it is used.
"""

import ast
import contextlib
import functools
import hashlib
import numbers
import os
import re
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from acmekit.errors import UsageError

__all__: list[str] = []

T = TypeVar("T")

TAG = re.compile(r"text-[0-9a-f]{8}")
_VARIABLE = re.compile(r"env:([A-Za-z_]\w*)")
# A longer whole number is more likely an account or a key than a size.
_MOST_DIGITS = 10
# A tag is slow to compute, so that a list of likely passwords is slow to try against it.
_HASH_ROUNDS = 100_000
# A message may quote only a part of a value, such as the token of a header or the password of a URL. Each pattern finds
# smaller parts than the one before. The last finds what stays the same however the rest is escaped.
_PARTS = (re.compile(r"[^\s:@=&?;,]{6,}"), re.compile(r"[^\s:@=&?;,/\\]{8,}"), re.compile(r"[A-Za-z0-9]{8,}"))
_SHORTEST_PART = 6
_SHORTEST_TEXT = 3

# Each text that this process has passed as an argument, and the name of that argument.
_passed: dict[str, str] = {}


def is_shareable(value: object) -> bool:
    """Whether a value is a number, a boolean, None, `env:NAME` or a tag, or a list of these."""
    if isinstance(value, list | tuple):
        return all(map(is_shareable, value))
    if isinstance(value, str):
        return bool(_VARIABLE.fullmatch(value) or TAG.fullmatch(value))
    if isinstance(value, int):
        return abs(value) < 10**_MOST_DIGITS
    return value is None or isinstance(value, numbers.Number)


def shareable(value: object) -> object:
    """The value if it is shareable, or else its tag, such as `text-3fa2c1d0`. Equal values have equal tags."""
    return value if is_shareable(value) else _tag(_canonical(value))


def shareable_arguments(arguments: Mapping[str, object]) -> dict[str, object]:
    """Named arguments, each as `shareable` gives it."""
    return {name: shareable(value) for name, value in arguments.items()}


def shareable_call(text: str) -> str:
    """Text such as `module:Name(size=4, key='...')`, with each argument as `shareable` gives it."""
    name, bracket, rest = text.partition("(")
    if not bracket:
        return text
    try:
        call = ast.parse(f"function({rest}", mode="eval").body
    except (SyntaxError, ValueError, RecursionError):
        call = None
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
        return f"{name}({_tag(rest)!r})"
    arguments = [("", _literal(node)) for node in call.args]
    arguments += [(f"{keyword.arg}=", _literal(keyword.value)) for keyword in call.keywords]
    if all(is_shareable(value) for _, value in arguments):
        return text
    return f"{name}({', '.join(prefix + repr(shareable(value)) for prefix, value in arguments)})"


def _literal(node: ast.expr) -> object:
    with contextlib.suppress(ValueError, TypeError):
        return ast.literal_eval(node)
    source = ast.unparse(node)
    with contextlib.suppress(ValueError):
        return float(source)  # `inf` and `nan` are names, not literals.
    return source


def _canonical(value: object) -> str:
    """A value as text that depends neither on the order of its keys nor on a passage through JSON."""
    if isinstance(value, dict):
        return repr(sorted((str(key), _canonical(child)) for key, child in value.items()))
    if isinstance(value, set | frozenset):
        return repr(sorted(map(_canonical, value)))
    return repr([_canonical(child) for child in value] if isinstance(value, list | tuple) else value)


@functools.cache
def _tag(text: str) -> str:
    return "text-" + hashlib.pbkdf2_hmac("sha256", text.encode(errors="replace"), b"acmekit", _HASH_ROUNDS, 4).hex()


def resolve_arguments(arguments: Mapping[str, object]) -> dict[str, Any]:
    """Named arguments with each `env:NAME` read from the environment. From now on, `redact` knows their text."""
    return {name: _resolve(name, value) for name, value in arguments.items()}


def resolve_partial(function: Callable[..., T]) -> Callable[..., T]:
    """A `functools.partial` with its arguments as `resolve_arguments` gives them. Other functions stay as they are."""
    if not isinstance(function, functools.partial):
        return function
    positional = [_resolve("argument", value) for value in function.args]
    return functools.partial(function.func, *positional, **resolve_arguments(function.keywords))


def _resolve(name: str, value: object) -> object:
    if any(map(_VARIABLE.fullmatch, _texts_in(value))):  # Or else the function gets the very object, not a copy.
        value = _read_variables(name, value)
    _passed.update(dict.fromkeys(_texts_in(value), name))
    return value


def _read_variables(name: str, value: Any) -> object:
    if isinstance(value, dict):
        return {key: _read_variables(name, child) for key, child in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(_read_variables(name, child) for child in value)
    match = _VARIABLE.fullmatch(value) if isinstance(value, str) else None
    if match is None:
        return value
    if match[1] not in os.environ:
        raise UsageError(
            f"{name} is to be read from the environment variable {match[1]}, which is not set.\n"
            f"Set it wherever this run trains or plays: export {match[1]}=..."
        )
    return os.environ[match[1]]


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str | bytes | os.PathLike):
        yield os.fsdecode(value)
    elif isinstance(value, dict | list | tuple | set | frozenset):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(child)
    elif isinstance(value, int) and not is_shareable(value):
        yield str(value)


def redact(message: str) -> str:
    """An error's message, with `<name>` wherever it quotes the text that was passed as the argument `name`."""
    names = {}
    for text, name in list(_passed.items()):
        parts = [part for pattern in _PARTS for part in pattern.findall(text)]
        for spelling in (text, repr(text)[1:-1], urllib.parse.quote(text, safe="", errors="replace"), *parts):
            if len(spelling) >= _SHORTEST_TEXT and spelling in message:
                names[spelling] = name
    if not names:
        return message
    patterns = [
        re.escape(text) if len(text) >= _SHORTEST_PART else rf"(?<!\w){re.escape(text)}(?!\w)"
        for text in sorted(names, key=len, reverse=True)
    ]
    return re.sub("|".join(patterns), lambda match: f"<{names[match[0]]}>", message)
