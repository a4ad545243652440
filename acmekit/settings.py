"""Dataclass fields as settings: their help, their range, and their conversion from text."""

import dataclasses
import decimal
import math
import numbers
import re
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from acmekit.errors import UsageError, suggest

__all__ = ["Settings", "setting"]

T = TypeVar("T")
_LARGEST_INTEGER = 2**63 - 1
TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
NOTHING = ("none", "null", "~")


def setting(
    default: T, help: str, *, minimum: float | None = None, above: float | None = None, maximum: float | None = None
) -> T:
    """A dataclass field with help and a range. A subclass that changes only the default keeps both."""
    metadata = {"help": help, "minimum": minimum, "above": above, "maximum": maximum}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A frozen dataclass that converts and checks its fields when it is made."""

    def __post_init__(self) -> None:
        for name, field in describe(type(self)).items():
            object.__setattr__(self, name, field.parse(getattr(self, name)))


class Field(NamedTuple):
    """A field that can be typed as a flag or written in a file."""

    name: str
    annotation: Any
    default: Any
    metadata: Mapping[str, Any]

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    def parse(self, value: Any) -> Any:
        try:
            parsed = _convert(value, self.annotation)
        except (ValueError, ArithmeticError):
            raise self._refusal(_in_words(self.annotation), value) from None
        minimum, above, maximum = (self.metadata.get(key) for key in ("minimum", "above", "maximum"))
        for number in parsed if isinstance(parsed, tuple) else [parsed]:
            if not isinstance(number, numbers.Real):
                continue
            if minimum is not None and number < minimum:
                raise self._refusal(f"at least {minimum:,}", parsed)
            if above is not None and number <= above:
                raise self._refusal(f"above {above:,}", parsed)
            if maximum is not None and number > maximum:
                raise self._refusal(f"at most {maximum:,}", parsed)
        return parsed

    def _refusal(self, expected: str, value: Any) -> UsageError:
        return UsageError(f"{self.name} must be {expected}, but it is {value!r:.80}.\nChange {self.flag}.")


def describe(cls: Any) -> dict[str, Field]:
    """The fields of a dataclass that hold numbers, text, switches or tuples of these."""
    try:
        hints = typing.get_type_hints(cls)
    except NameError:  # A postponed annotation names something local; the default then shows the type.
        hints = {}
    described = {}
    for field in dataclasses.fields(cls):
        inherited = [getattr(base, "__dataclass_fields__", {}).get(field.name) for base in cls.__mro__]
        metadata = next((each.metadata for each in inherited if each and each.metadata), field.metadata)
        annotation = hints.get(field.name, type(field.default) if isinstance(field.type, str) else field.type)
        # Not a test for MISSING, which is another object in a class that was pickled by value.
        default = field.default_factory() if callable(field.default_factory) else field.default
        if field.init and _is_plain(annotation):
            described[field.name] = Field(field.name, annotation, default, metadata)
    return described


def parse_all(values: Mapping[str, Any], fields: Mapping[str, Field], source: str) -> dict[str, Any]:
    """Converts each value to its field's type, and refuses a name that no field has."""
    for name in values:
        if name not in fields:
            hint = suggest(name, fields, "Add --help to the command to list the settings.")
            raise UsageError(f"unknown setting {name!r:.80} in {source}. {hint}")
    return {name: fields[name].parse(value) for name, value in values.items()}


def alternatives(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def is_sequence(annotation: Any) -> bool:
    return typing.get_origin(annotation) in (tuple, list, Sequence)


def _is_plain(annotation: Any) -> bool:
    return annotation is not types.NoneType and all(
        option in (bool, int, float, str, types.NoneType)
        or typing.get_origin(option) is Literal
        or (is_sequence(option) and all(part in (int, float, str, ...) for part in typing.get_args(option)))
        for option in alternatives(annotation)
    )


def _convert(value: Any, annotation: Any) -> Any:
    options = alternatives(annotation)
    word = str(value).strip().lower()
    if types.NoneType in options and word in NOTHING:
        return None
    if len(options) > 1:
        for option in options:
            try:
                return _convert(value, option)
            except (ValueError, ArithmeticError):
                continue
    elif is_sequence(annotation):
        return _convert_sequence(value, annotation)
    elif typing.get_origin(annotation) is Literal:
        choices = {str(choice).lower(): choice for choice in typing.get_args(annotation)}
        if word in choices:
            return choices[word]
    elif annotation is bool and word in TRUTH:
        return TRUTH[word]
    elif annotation is str and isinstance(value, str):
        return value
    elif annotation is float and math.isfinite(float(word)):
        return float(word)
    elif annotation is int:
        number = decimal.Decimal(word)  # Exact, so that 1e6 is a whole number and 1.5 is not.
        if abs(number) <= _LARGEST_INTEGER and number == int(number):
            return int(number)
    raise ValueError(value)


def _convert_sequence(value: Any, annotation: Any) -> Sequence[Any]:
    if isinstance(value, str):
        value = re.findall(r"[^\s,]+", value.strip().strip("[]()"))
    elif not isinstance(value, Sequence):
        value = [value]
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is not tuple or parts[-1] is ...:
        parts = parts[:1] * len(value)
    converted = [_convert(item, part) for item, part in zip(value, parts, strict=True)]
    return converted if origin is list else tuple(converted)


def _in_words(annotation: Any) -> str:
    options = alternatives(annotation)
    if len(options) > 1:
        return " or ".join(_in_words(option) for option in options)
    parts = typing.get_args(annotation)
    if is_sequence(annotation):
        count = f"{len(parts)} values" if len(parts) > 1 and parts[-1] is not ... else "a list of values"
        return f"{count}, each {_in_words(parts[0])}"
    if parts:
        return "one of " + ", ".join(map(str, parts))
    words = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}
    return words.get(annotation, "none")
