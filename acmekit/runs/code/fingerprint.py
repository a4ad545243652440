"""A hash of what the user's code does.

It covers the bytecode of a function or class, and all that this reaches through globals, closures, defaults, partials
and attributes. Libraries count by name. Left out are values named as seeds or as places for output, and state that the
code itself changes. Of very large data, only the size and the start count.
"""

import argparse
import collections
import contextlib
import dataclasses
import enum
import functools
import hashlib
import inspect
import itertools
import numbers
import os
import re
import sys
import types
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import jax
import numpy as np

from acmekit import references
from acmekit.runs.code import bytecode, imports

_MAX_DEPTH = 80
_MAX_VALUES = 100_000
_MAX_ARRAY_SIZE = 2**22
# Collections share the first allowance of items. Once it is spent, each still has the second.
_MAX_ITEMS = 20_000
_MIN_ITEMS = 32
_SEED = re.compile(r"(?i)(?!n_|num_).*seeds?(_?(offset|base|value|id|idx|index|list|\d+))?")
_RANDOM_KEY = re.compile(r"(?i).*(key|rng)")
_OUTPUT = re.compile(
    r"(?i)_*(out|run_name|run_id|"
    r"((\w+_)?(out|output|log)|run|exp|experiment|result|save|video|monitor)s?_?(dir|directory|folder|path|file))"
)
_CONTAINERS = (list, dict, set, collections.deque, np.ndarray)
# The attributes of other libraries' objects are mostly state, such as a logger's or a random generator's.
_MODULES_OF_RECORDS = ("acmekit.builders", "haiku.", "ml_collections.")


class Fingerprint(NamedTuple):
    """What was found in some code.

    Attributes:
        digest: Its hash, after the version of Python whose bytecode went into it, as in "3.11:0a1b...".
        has_users_code: Whether any of it is the user's own.
        environment_ids: The Gymnasium ids that it names.
    """

    digest: str
    has_users_code: bool
    environment_ids: list[str]


def fingerprint(thing: object, leaving_out: object = None) -> Fingerprint:
    """The fingerprint of a function, a class or any other value. `leaving_out` is an object that does not count."""
    effects = bytecode.Effects()
    _Walk(effects, leaving_out).text(thing)  # The first walk finds out which values are only state.
    walk = _Walk(effects, leaving_out)
    digest = f"{sys.version_info.major}.{sys.version_info.minor}:{_hash(walk.text(thing))}"
    return Fingerprint(digest, walk.has_users_code, sorted(walk.environment_ids))


def are_comparable(first: str | None, second: str | None) -> bool:
    """Whether both digests exist and come from one version of Python, so that the same code gives the same digest."""
    return bool(first and second and first.partition(":")[0] == second.partition(":")[0])


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _varies_by_run(name: object, value: object) -> bool:
    """Whether a value is a seed, a random key or a place for output, to judge by its name."""
    if not isinstance(name, str) or callable(value):
        return False
    if _OUTPUT.fullmatch(name):
        return isinstance(value, str | os.PathLike)
    if _RANDOM_KEY.fullmatch(name):
        return isinstance(value, jax.Array)
    return bool(_SEED.fullmatch(name))


def _is_tally(name: str, value: object, tallies: set[str]) -> bool:
    return name in tallies and isinstance(value, (numbers.Number, *_CONTAINERS))


@functools.lru_cache
def _effects_in_use(cls: type) -> bytecode.Effects:
    """What the methods of a class change, apart from those that set an object up."""
    effects = bytecode.Effects()
    for base in cls.__mro__:
        for name, member in vars(base).items():
            sets_up = name in ("__init__", "__post_init__") or name.lstrip("_").startswith(("set", "config", "with"))
            if inspect.isfunction(member) and references.is_users(member) and not sets_up:
                effects.update(bytecode.read(member.__code__).effects)
            elif isinstance(member, functools.cached_property):
                effects.own_attributes.add(name)
    return effects


def _attributes(value: object) -> Mapping[str, Any]:
    """An object's own attributes, read without running any of its code."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        slots = [name for name, slot in vars(type(value)).items() if isinstance(slot, types.MemberDescriptorType)]
        return {name: getattr(value, name, None) for name in slots}


class _Walk:
    """Turns values into text that is the same in every process, wherever the files lie."""

    def __init__(self, effects: bytecode.Effects, leaving_out: object) -> None:
        self.has_users_code = False
        self.environment_ids: set[str] = set()
        self._effects = effects
        # Each value is kept beside its text, so that no other can take its id.
        self._known: dict[int, tuple[object, str]] = {id(leaving_out): (leaving_out, "left out")}
        self._depth = 0
        self._items_left = _MAX_ITEMS
        self._folder: Path | None = None
        """That of the user's file which is being read."""

    def text(self, value: Any) -> str:
        """The text of any value."""
        depth, folder = self._depth, self._folder
        try:
            return self._text(value)
        except Exception:  # A proxy or a deleted array can raise anything, which must not cost the user a run.
            return type(value).__qualname__
        finally:
            self._depth, self._folder = depth, folder

    def _text(self, value: Any) -> str:
        if value is None or isinstance(value, numbers.Number | np.generic | enum.Enum | range | np.dtype):
            return repr(value)
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if isinstance(value, str):
            return self._string(value)
        if id(value) not in self._known:
            if self._depth > _MAX_DEPTH or len(self._known) > _MAX_VALUES:
                return "too far"
            self._known[id(value)] = value, "itself"
            self._depth += 1
            self._known[id(value)] = value, _hash(*self._parts(value))
        return self._known[id(value)][1]

    def _string(self, value: str) -> str:
        if spec := gymnasium.registry.get(value.rpartition(":")[2]):
            self.environment_ids.add(spec.id)
            if users_code := _users_entry_point(spec):
                self.has_users_code = True
                return repr(spec.id) + self.text(users_code) + self.text((spec.kwargs, spec.max_episode_steps))
        if self._folder and os.path.isabs(value) and value != os.sep:
            path = Path(value)
            if path.is_relative_to(self._folder) or self._folder.is_relative_to(path):  # It moves with the project.
                return repr(os.path.relpath(path, self._folder))
        return repr(value)

    def _enter_users_code(self, file: str | None) -> None:
        self.has_users_code = True
        self._folder = Path(file).parent if file else None

    def _parts(self, value: Any) -> Iterable[object]:
        if isinstance(value, bytes | bytearray):
            return [hashlib.sha256(value).hexdigest()]
        if isinstance(value, np.ndarray | jax.Array):
            return value.shape, str(value.dtype), self._array(value)
        if _is_plain_mapping(value):
            return len(value), self._named(dict(self._first(value.items())))
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self.text(type(value)), self._named(dict(zip(value._fields, value, strict=True)))
        if isinstance(value, list | tuple | collections.deque):
            return len(value), [self.text(item) for item in self._first(value)]
        if isinstance(value, set | frozenset):
            is_whole = len(self._first(value)) == len(value)  # The order of a set differs between processes.
            return sorted(map(self.text, value)) if is_whole else [len(value)]
        if isinstance(value, types.ModuleType):
            return [imports.syntax_hash(value.__name__) or value.__name__]
        if isinstance(value, type):
            return self._class(value)
        return self._callable(value) or self._instance(value)

    def _first(self, items: Iterable[Any]) -> list[Any]:
        first = list(itertools.islice(items, max(self._items_left, _MIN_ITEMS)))
        self._items_left -= len(first)
        return first

    def _array(self, array: np.ndarray | jax.Array) -> str | None:
        if not isinstance(array.dtype, np.dtype):  # Random keys.
            return None
        start = np.asarray(array).flat[:_MAX_ARRAY_SIZE]
        return self.text(start.tolist()) if array.dtype.hasobject else hashlib.sha256(start.tobytes()).hexdigest()

    def _named(self, values: Mapping[Any, object]) -> list[tuple[str, str]]:
        counted = [(name, value) for name, value in values.items() if not _varies_by_run(name, value)]
        return sorted((self.text(name), self.text(value)) for name, value in counted)

    def _callable(self, value: Any) -> Iterable[object] | None:
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, functools.partial | functools.partialmethod):
            return self.text(value.func), self._named(_positional_arguments(value) | value.keywords)
        if isinstance(value, jax.custom_vjp | jax.custom_jvp):
            return self._named({name: getattr(value, name, None) for name in ("fun", "fwd", "bwd", "jvp")})
        if isinstance(value, types.MethodType):
            return self.text(value.__func__), self.text(value.__self__)
        if isinstance(value, staticmethod | classmethod):
            return [self.text(value.__func__)]
        if isinstance(value, property):
            return self.text(value.fget), self.text(value.fset)
        if isinstance(value, functools.cached_property):
            return [self.text(value.func)]
        if isinstance(value, types.BuiltinFunctionType | np.ufunc):
            return [value.__name__]
        if "__wrapped__" in _attributes(value):  # As by jax.jit.
            return [self.text(value.__wrapped__)]
        return None

    def _function(self, function: types.FunctionType) -> Iterable[object]:
        captured = {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # A variable that has no value yet.
                captured[name] = cell.cell_contents
        if not references.is_users(function):
            return function.__name__, self._named(captured)  # A library's closure holds what the user gave it.
        self._enter_users_code(function.__globals__.get("__file__"))
        reading = bytecode.read(function.__code__)
        self._effects.update(reading.effects)
        positional = function.__code__.co_varnames[: function.__code__.co_argcount]
        defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
        return (
            [(name, self._argument(name, argument)) for name, argument in reading.operations],
            self._named(defaults | (function.__kwdefaults__ or {})),
            [self._lookup(each, captured if each.is_captured else function.__globals__) for each in reading.lookups],
            [imports.syntax_hash(name) for name in reading.imports],
        )

    def _argument(self, operation: str, argument: object) -> str:
        return self.text(argument) if operation.endswith("_CONST") else repr(argument)

    def _lookup(self, lookup: bytecode.Lookup, scope: Mapping[str, object]) -> str | None:
        """The text of only that part of a variable which the code asks for, so `args.size` ignores `args.out`."""
        name = lookup.name
        if name not in scope or name in self._effects.variables or name in ("__name__", "__file__"):
            return None
        value = scope[name]
        if name in self._effects.containers and isinstance(value, _CONTAINERS) and not lookup.is_unpacked:
            return None
        for step in lookup.path:
            try:
                value, name = _member(value, step), step
            except Exception:  # There is no such member, however a library's `__getattr__` says so.
                break
            if _is_tally(name, value, self._effects.tallies):
                return None
        return None if _varies_by_run(name, value) else self.text(value)

    def _class(self, cls: type) -> Iterable[object]:
        if not references.is_users(cls):
            return [cls.__qualname__]
        self._enter_users_code(getattr(sys.modules.get(cls.__module__), "__file__", None))
        members = {}
        for name, member in vars(cls).items():
            is_function = callable(member) or isinstance(member, classmethod | property)
            # `self.total += 1` leaves the class's number as it was, but `self.log.append(x)` changes its list.
            is_shared = name in self._effects.own_tallies and isinstance(member, _CONTAINERS)
            is_state = is_shared or name in self._effects.attributes or name in self._effects.tallies
            if is_function or not (name.startswith("__") or is_state):
                members[name] = member
        if dataclasses.is_dataclass(cls):  # Its generated methods hold its defaults under other names, seeds and all.
            members = {name: member for name, member in members.items() if not _is_generated(member)}
            members |= {f"{field.name} factory": field.default_factory for field in dataclasses.fields(cls)}
        return cls.__name__, [self.text(base) for base in cls.__bases__], self._named(members)

    def _instance(self, value: object) -> Iterable[object]:
        cls: type = type(value)
        is_record = dataclasses.is_dataclass(cls) or isinstance(value, argparse.Namespace | types.SimpleNamespace)
        if is_record or references.is_users(cls) or cls.__module__.startswith(_MODULES_OF_RECORDS):
            in_use = _effects_in_use(cls)
            tallies = self._effects.tallies | in_use.own_tallies
            counted = {
                name: each
                for name, each in _attributes(value).items()
                if not (name in in_use.own_attributes or _is_tally(name, each, tallies))
            }
            return self.text(cls), self._named(counted)
        if isinstance(value, gymnasium.Env):  # One that was built beforehand.
            return cls.__qualname__, self.text(type(value.unwrapped)), self.text(value.unwrapped.spec)
        return [repr(value) if isinstance(value, gymnasium.Space) else cls.__qualname__]


def _is_plain_mapping(value: object) -> bool:
    """Whether a value is a dictionary, or a library's likeness of one, such as Hydra's config."""
    is_of_a_library = isinstance(value, Mapping) and not references.is_users(type(value))
    return isinstance(value, dict) or (is_of_a_library and value is not os.environ)


def _positional_arguments(partial: functools.partial[Any] | functools.partialmethod[Any]) -> dict[str, object]:
    """Those that a partial holds, by the names of the user's parameters, which tell a seed from a setting."""
    if isinstance(partial, functools.partial) and references.is_users(partial.func):
        with contextlib.suppress(TypeError, ValueError):  # They do not fit, or it has no signature.
            return dict(inspect.signature(partial.func).bind_partial(*partial.args).arguments)
    return {"*": partial.args}


def _is_generated(member: Any) -> bool:
    return inspect.isfunction(member) and inspect.unwrap(member).__code__.co_filename == "<string>"


def _member(value: Any, name: str) -> object:
    """An attribute or an entry that is plain data. Raises for a method, a property, or what a library defines."""
    if isinstance(value, dict):
        if name not in value:  # A defaultdict would add it.
            raise KeyError(name)
        return value[name]
    if isinstance(value, type) or (isinstance(value, types.ModuleType) and not references.is_users(value)):
        raise KeyError(name)
    if isinstance(value, tuple) and name in getattr(value, "_fields", ()):
        return getattr(value, name)
    if hasattr(type(value), "__getattr__") and not hasattr(type(value), name):  # Such as absl's FLAGS.
        return getattr(value, name)
    return _attributes(value)[name]


def _users_entry_point(spec: gymnasium.envs.registration.EnvSpec) -> object:
    """What builds a registered environment, if that is the user's code."""
    if not isinstance(spec.entry_point, str):
        return spec.entry_point if references.is_users(spec.entry_point) else None
    module, _, name = spec.entry_point.partition(":")
    if module.startswith(("__main__", references.SCRIPT_MODULE, references.FILE_MODULE)):  # No import finds these.
        return getattr(sys.modules.get(module), name, None)
    return imports.syntax_hash(module)
