"""What a function's bytecode reads from outside, and what it changes there."""

import dataclasses
import dis
import functools
from collections.abc import Sequence
from types import CodeType
from typing import NamedTuple

_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_MUTATORS = ("add", "append", "appendleft", "clear", "discard", "extend", "pop", "remove", "setdefault", "update")
_PADDING = ("NOP", "EXTENDED_ARG", "PUSH_NULL")


class Lookup(NamedTuple):
    """A global or captured variable, and the attributes and constant keys that follow it, as in `args.sizes["a"]`."""

    name: str
    is_captured: bool
    path: tuple[str, ...]


@dataclasses.dataclass
class Effects:
    """The names of what some code changes as it runs."""

    variables: set[str] = dataclasses.field(default_factory=set)
    """The global and captured variables that it assigns."""
    attributes: set[str] = dataclasses.field(default_factory=set)
    """The attributes that it assigns, on anything but `self`."""
    accumulators: set[str] = dataclasses.field(default_factory=set)
    """The variables and attributes that it changes in place, as `calls += 1` and `log.append(x)` do."""

    def update(self, other: "Effects") -> None:
        """Adds those of other code."""
        self.variables |= other.variables
        self.attributes |= other.attributes
        self.accumulators |= other.accumulators


class Reading(NamedTuple):
    """A function's code, with that of the functions and classes nested in it.

    Attributes:
        operations: Each instruction's name and argument. Line numbers, comments and docstrings leave no trace.
        lookups: What it reads from outside.
        imports: The modules that it imports as it runs.
        effects: What it changes outside.
    """

    operations: list[tuple[str, object]]
    lookups: list[Lookup]
    imports: list[str]
    effects: Effects


@functools.lru_cache(maxsize=4096)
def read(code: CodeType) -> Reading:
    """Takes a function's code apart."""
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    reading = Reading([("arguments", arguments)], [], [], Effects())
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _PADDING]
    for index, instruction in enumerate(instructions):
        operation, argument = instruction.opname, instruction.argval
        if isinstance(argument, CodeType):
            inner = read(argument)
            reading.operations.extend(inner.operations)
            reading.lookups.extend(each for each in inner.lookups if each.name not in code.co_cellvars)
            reading.imports.extend(inner.imports)
            reading.effects.update(inner.effects)
            continue
        reading.operations.append((operation, argument))
        following = instructions[index + 1 : index + 16]
        if operation in _VARIABLE_LOADS and argument not in code.co_cellvars:
            reading.lookups.append(Lookup(argument, argument in code.co_freevars, _path(following)))
        if operation in _VARIABLE_LOADS + _ATTRIBUTE_LOADS and _changes_in_place(following):
            reading.effects.accumulators.add(argument)
        if operation == "STORE_GLOBAL" or (operation == "STORE_DEREF" and argument in code.co_freevars):
            reading.effects.variables.add(argument)
        elif operation == "STORE_ATTR":
            _note_assignment(argument, instructions[index - 1], reading.effects)
        elif operation == "IMPORT_NAME":
            reading.imports.append(argument)
    return reading


def _path(following: Sequence[dis.Instruction]) -> tuple[str, ...]:
    match following:
        case [first, *rest] if first.opname in _ATTRIBUTE_LOADS:
            return (first.argval, *_path(rest))
        case [key, fetch, *rest] if key.opname == "LOAD_CONST" and fetch.opname == "BINARY_SUBSCR":
            return (key.argval, *_path(rest)) if isinstance(key.argval, str) else ()
    return ()


def _changes_in_place(following: Sequence[dis.Instruction]) -> bool:
    """Whether the value just loaded is the `x` of `x.append(...)`, `x[key] = ...` or `x[key] += ...`."""
    match following:
        case [method, *_] if method.opname in _ATTRIBUTE_LOADS:
            return method.argval in _MUTATORS
        case [key, then, *_] if key.opname.startswith("LOAD_"):
            return then.opname in ("STORE_SUBSCR", "DUP_TOP_TWO") or (then.opname, then.arg) == ("COPY", 2)
    return False


def _note_assignment(attribute: str, before: dis.Instruction, effects: Effects) -> None:
    # One instruction of Python 3.13 can name two variables, of which the second is the object.
    target = before.argval[-1] if isinstance(before.argval, tuple) else before.argval
    if before.opname in ("ROT_TWO", "SWAP"):  # How `x.attribute += ...` ends.
        effects.accumulators.add(attribute)
    if target != "self":
        effects.attributes.add(attribute)
