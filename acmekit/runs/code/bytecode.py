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
_CLASS_LABELS = ("__doc__", "__firstlineno__")


class Lookup(NamedTuple):
    """A global or captured variable, and the attributes and constant keys that follow it, as in `args.sizes["a"]`."""

    name: str
    is_captured: bool
    path: tuple[str, ...]
    is_unpacked: bool
    """Whether it is the `x` of `f(**x)`, and so holds settings even if the code changes it."""


@dataclasses.dataclass
class Effects:
    """The names of what some code changes as it runs."""

    variables: set[str] = dataclasses.field(default_factory=set)
    """The global and captured variables that it assigns."""
    containers: set[str] = dataclasses.field(default_factory=set)
    """Those that it changes in place, as in `log.append(x)` or `cache[key] = x`."""
    attributes: set[str] = dataclasses.field(default_factory=set)
    """The attributes that it assigns on what may be a class."""
    tallies: set[str] = dataclasses.field(default_factory=set)
    """The attributes that it changes in place, as in `other.calls += 1`, on anything but `self`."""
    own_tallies: set[str] = dataclasses.field(default_factory=set)
    """Those of `self`."""
    own_attributes: set[str] = dataclasses.field(default_factory=set)
    """The attributes of `self` that it assigns."""

    def update(self, other: "Effects") -> None:
        """Adds those of other code."""
        for kind, names in vars(self).items():
            names.update(getattr(other, kind))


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
        if instruction.opcode in dis.hasconst:  # Python 3.11 gives no value for a call's keywords.
            argument = code.co_consts[instruction.arg or 0]
        if isinstance(argument, CodeType):
            inner = read(argument)
            reading.operations.extend(inner.operations)
            reading.lookups.extend(each for each in inner.lookups if each.name not in code.co_cellvars)
            reading.imports.extend(inner.imports)
            reading.effects.update(inner.effects)
            continue
        following = instructions[index + 1 : index + 16]
        if following and following[0].opname == "STORE_NAME" and following[0].argval in _CLASS_LABELS:
            continue
        reading.operations.append((operation, argument))
        _note_effect(instructions, index, code, reading.effects)
        if operation in _VARIABLE_LOADS and argument not in code.co_cellvars:
            is_unpacked = following[0].opname == "DICT_MERGE"
            reading.lookups.append(Lookup(argument, argument in code.co_freevars, _path(following), is_unpacked))
        elif operation == "IMPORT_NAME":
            reading.imports.append(argument)
    return reading


def _path(following: Sequence[dis.Instruction]) -> tuple[str, ...]:
    match following:
        case [method, key, *_] if method.argval == "get" and key.opname == "LOAD_CONST":
            return (key.argval,) if isinstance(key.argval, str) else ()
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


def _note_effect(instructions: Sequence[dis.Instruction], index: int, code: CodeType, effects: Effects) -> None:
    operation, name = instructions[index].opname, instructions[index].argval
    following = instructions[index + 1 : index + 3]
    if operation == "STORE_GLOBAL" or (operation == "STORE_DEREF" and name in code.co_freevars):
        effects.variables.add(name)
    elif operation in _VARIABLE_LOADS and _changes_in_place(following):
        effects.containers.add(name)
    elif operation == "STORE_ATTR":
        before = instructions[index - 1]
        if _loaded_name(before) == "self":
            effects.own_attributes.add(name)
        elif before.opname.startswith((*_VARIABLE_LOADS, "CALL")) or _loaded_name(before) in ("cls", "__class__"):
            effects.attributes.add(name)
    elif operation in _ATTRIBUTE_LOADS:
        is_augmented = instructions[index - 1].opname in ("DUP_TOP", "COPY")  # Those begin it.
        if is_augmented or _changes_in_place(following):
            owner = instructions[index - 2 if is_augmented else index - 1]
            (effects.own_tallies if _loaded_name(owner) == "self" else effects.tallies).add(name)


def _loaded_name(load: dis.Instruction) -> object:
    # One instruction of Python 3.13 can name two variables, of which the second is loaded last.
    return load.argval[-1] if load.opname.endswith("FAST") and isinstance(load.argval, tuple) else load.argval
