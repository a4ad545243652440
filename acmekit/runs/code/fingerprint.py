"""A hash of the user's code and of the values that it is given, which tells whether two runs had the same.

A class or function that can be imported counts by its syntax, and by that of the top-level statements and the user's
modules that it depends on, and by the numbers among its globals. One from a script, a notebook or inside a function
counts by its own syntax, and by the present values of all the variables that it reads. Libraries count by name.
"""

import argparse
import ast
import contextlib
import dataclasses
import enum
import functools
import hashlib
import inspect
import itertools
import linecache
import numbers
import os
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import dm_env
import gymnasium
import jax
import numpy as np

from acmekit import ownership, references
from acmekit.runs.code import imports, syntax

# Syntax trees differ between versions of Python.
_METHOD = f"syntax-{sys.version_info.major}.{sys.version_info.minor}"
_MAX_DEPTH = 40
_MAX_ITEMS = 20_000
_MAX_ARRAY_SIZE = 2**22
_LITERALS = (numbers.Number, np.generic, np.dtype, bytes, range, enum.Enum, gymnasium.Space)
_FUNCTION_WRAPPERS = (types.MethodType, functools.partial, functools.partialmethod, functools.cached_property, property)
_WRAPPED_PARTS = ("__func__", "__self__", "func", "args", "keywords", "fget")
# Other libraries' objects mostly hold state, as a logger or a random generator does.
_LIBRARIES_OF_SETTINGS = ("acmekit.builders", "haiku.", "ml_collections.")


class Fingerprint(NamedTuple):
    """What `fingerprint` found.

    Attributes:
        digest: The hash, after the name of the method that made it, as in "syntax-3.11:0a1b...".
        has_users_code: Whether any of the code is the user's own.
        environment_ids: The Gymnasium ids that it names.
    """

    digest: str
    has_users_code: bool
    environment_ids: list[str]


def fingerprint(thing: object, *leaving_out: object) -> Fingerprint:
    """The fingerprint of a function, a class or any other value. `leaving_out` are objects that do not count."""
    hasher = _Hasher(leaving_out)
    digest = _combine([hasher.hash(thing), _METHOD])
    return Fingerprint(f"{_METHOD}:{digest}", hasher.has_users_code, sorted(hasher.environment_ids))


def are_comparable(first: str | None, second: str | None) -> bool:
    """Whether both digests exist and were made by one method, so that the same code gives the same digest."""
    return bool(first and second and first.partition(":")[0] == second.partition(":")[0])


def _combine(hashes: Iterable[str]) -> str:
    parts = list(hashes)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16] if any(parts) else ""


class _Hasher:
    """Hashes values alike in every process. What does not count, such as a lock or a logger, has the hash ""."""

    def __init__(self, leaving_out: Iterable[object]) -> None:
        self.has_users_code = False
        self.environment_ids: set[str] = set()
        # Each value is kept beside its hash, so that no other can take its id.
        self._seen: dict[int, tuple[object, str]] = {id(each): (each, "") for each in leaving_out}
        self._depth = 0

    def hash(self, value: object) -> str:
        if id(value) not in self._seen and self._depth < _MAX_DEPTH:
            self._seen[id(value)] = value, ""  # In case it holds itself.
            self._depth += 1
            with contextlib.suppress(Exception):  # A proxy or a deleted array can raise anything.
                self._seen[id(value)] = value, _combine(self._parts(value))
            self._depth -= 1
        return self._seen[id(value)][1] if id(value) in self._seen else ""

    def _parts(self, value: Any) -> Iterable[str]:
        """The texts and the hashes of which a value's hash is made."""
        if value is None or isinstance(value, _LITERALS):
            return [repr(value)]
        if isinstance(value, str | os.PathLike):
            return self._environment_id(str(value)) or [repr(str(value))]
        if isinstance(value, np.ndarray | jax.Array):
            start = np.asarray(value).flat[:_MAX_ARRAY_SIZE]
            if start.dtype.hasobject:
                return [self.hash(start.tolist())]
            return [str(value.shape), hashlib.sha256(start.tobytes()).hexdigest()]
        if isinstance(value, Mapping) and value is not os.environ:
            return self._named(value)
        if isinstance(value, Sequence):
            return map(self.hash, itertools.islice(value, _MAX_ITEMS))
        if isinstance(value, set | frozenset):
            return sorted(map(self.hash, value))
        return self._parts_of_code(value) or self._instance(value)

    def _parts_of_code(self, value: Any) -> list[str]:
        """The parts of a module, a class or any kind of function. Other values have none."""
        if isinstance(value, types.ModuleType):
            return self._modules([value.__name__]) or [value.__name__]
        if isinstance(value, _FUNCTION_WRAPPERS):
            return self._named({name: getattr(value, name, None) for name in _WRAPPED_PARTS})
        if callable(value) and (module := _module_to_import_from(value)):
            return self._importable(module, value.__qualname__)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, types.BuiltinFunctionType | np.ufunc):
            return [value.__name__]
        if isinstance(value, classmethod) or (callable(value) and hasattr(value, "__wrapped__")):  # As by jax.jit.
            return [self.hash(value.__wrapped__)]
        return []

    def _named(self, values: Mapping[Any, object]) -> list[str]:
        items = itertools.islice(values.items(), _MAX_ITEMS)
        return sorted(self.hash(name) + digest for name, value in items if (digest := self.hash(value)))

    def _environment_id(self, text: str) -> list[str]:
        """If the text is a Gymnasium id of the user's own, what it builds. Any module before the id does not count."""
        spec = gymnasium.registry.get(text.rpartition(":")[2])
        if spec is None:
            return []
        self.environment_ids.add(spec.id)
        code = spec.entry_point
        if not isinstance(code, str):
            builds = [self.hash(code)] if references.is_users(code) else []
        elif code.startswith(("__main__", references.SCRIPT_MODULE, references.FILE_MODULE)):  # No import finds these.
            module, _, name = code.partition(":")
            builds = [self.hash(getattr(sys.modules.get(module), name, None))]
        else:
            builds = self._modules([code.partition(":")[0]])
        return [spec.id, *builds, self.hash((spec.kwargs, spec.max_episode_steps))] if builds else []

    def _modules(self, names: Iterable[str]) -> list[str]:
        """The syntax of those of these modules that are the user's, and of all that they import."""
        sources = imports.sources_of(names).values()
        self.has_users_code |= bool(sources)
        return sorted(syntax.syntax_hash([syntax.parse(source)]) for source in sources)

    def _code(self, nodes: Sequence[ast.AST], package: str | None) -> list[str]:
        """The syntax of some code, with the environments that it names and the modules that it imports."""
        self.has_users_code = True
        constants = [node.value for outer in nodes for node in ast.walk(outer) if isinstance(node, ast.Constant)]
        modules = imports.imports_in(nodes, package or "").modules
        return [syntax.syntax_hash(nodes), self.hash(constants), *self._modules(modules)]

    def _importable(self, module: types.ModuleType, name: str) -> list[str]:
        file = syntax.TopLevel(syntax.parse(imports.source_as_loaded(Path(str(module.__file__)), module.__name__)))
        names = file.dependencies([name])
        statements = [*file.setters_of(names), *file.imports_for_effect()]
        # A constant may have come from an environment variable, or have been set by the script that imported it.
        values = {each: vars(module).get(each) for each in names if each not in file.declared_global}
        constants = {each: value for each, value in values.items() if isinstance(value, numbers.Number)}
        return [name, *self._code(statements, module.__package__), *self._named(constants)]

    def _function(self, function: types.FunctionType) -> list[str]:
        code, captured = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # A variable that has no value yet.
                captured[name] = cell.cell_contents
        if not references.is_users(function):
            return [function.__name__, *self._named(captured)]  # A library's closure holds what the user gave it.
        nodes = _definitions_of(function)
        names = [name for node in nodes for name in _variables_read(node)] if nodes else [*code.co_names, *captured]
        scope = function.__globals__ | captured
        values = {name: _value_of(name, scope) for name in names if not name.startswith("__")}
        values["defaults="] = function.__defaults__, function.__kwdefaults__
        if len(nodes) != 1:  # It was typed at a prompt, or is one of several lambdas on a line.
            values["literals="] = code.co_names, code.co_consts
        return [*self._code(nodes, scope.get("__package__")), *self._named(values)]

    def _class(self, cls: type) -> list[str]:
        if not references.is_users(cls):
            return [cls.__qualname__]
        self.has_users_code = True
        members = {name: each for name, each in vars(cls).items() if callable(each) or not name.startswith("__")}
        return [cls.__name__, self.hash(cls.__bases__), *self._named(members)]

    def _instance(self, value: object) -> list[str]:
        cls: type = type(value)
        if isinstance(value, gymnasium.Env | dm_env.Environment):  # Its other attributes are an episode's state.
            names = [prefix + name for name in inspect.signature(cls).parameters for prefix in ("", "_")]
            attributes = {name: vars(value).get(name) for name in (*names, "spec")}
        elif _holds_settings(cls):
            names = [*getattr(value, "__dict__", ()), *getattr(cls, "__slots__", ())]
            cached = [name for name in names if isinstance(getattr(cls, name, None), functools.cached_property)]
            attributes = {name: getattr(value, name, None) for name in names if name not in cached}
        else:
            return []
        # None often keeps the place of an object that does not count, such as a spec that is only known later.
        return [self.hash(cls), *self._named({name: each for name, each in attributes.items() if each is not None})]


def _holds_settings(cls: type) -> bool:
    is_record = dataclasses.is_dataclass(cls) or issubclass(cls, argparse.Namespace | types.SimpleNamespace)
    return is_record or references.is_users(cls) or cls.__module__.startswith(_LIBRARIES_OF_SETTINGS)


def _module_to_import_from(thing: object) -> types.ModuleType | None:
    """The user's module that has this class or function at its top level, unless that is a script."""
    module = sys.modules.get(getattr(thing, "__module__", None) or "")
    file = getattr(module, "__file__", None) or ""
    is_importable = ownership.is_users_file(file) and os.path.isfile(file) and not references.is_script(module)
    return module if is_importable and getattr(module, getattr(thing, "__qualname__", ""), None) is thing else None


def _definitions_of(function: types.FunctionType) -> list[ast.AST]:
    """The definitions that begin on the function's first line. There are none if its source cannot be had."""
    code = function.__code__
    if os.path.isfile(code.co_filename):
        tree = syntax.parse(imports.source_as_loaded(Path(code.co_filename), function.__module__))
    else:
        tree = syntax.parse("".join(linecache.getlines(code.co_filename)))  # A notebook keeps its cells there.
    found: list[ast.AST] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda) and getattr(node, "name", "<lambda>") == code.co_name:
            first = (getattr(node, "decorator_list", None) or [node])[0]
            if first.lineno == code.co_firstlineno:
                found.append(node)
    return found


def _variables_read(definition: ast.AST) -> list[str]:
    """The variables that a function reads but never binds, each with its attributes, as in "args.size"."""
    nodes = list(ast.walk(definition))
    bound = {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return [name for name in _dotted_names(definition) if name.partition(".")[0] not in bound]


def _dotted_names(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name | ast.Attribute) and all(map(str.isidentifier, ast.unparse(node).split("."))):
        yield ast.unparse(node)
    else:
        for child in ast.iter_child_nodes(node):
            yield from _dotted_names(child)


def _value_of(dotted_name: str, scope: Mapping[str, object]) -> object:
    """Only the part of a variable that the code asks for, so that `args.size` ignores `args.seed`."""
    variable, *attributes = dotted_name.split(".")
    value = scope.get(variable)
    with contextlib.suppress(Exception):  # There is no such attribute, however a `__getattr__` says so.
        for attribute in attributes:
            is_library = isinstance(value, types.ModuleType) and not references.is_users(value)
            if is_library or inspect.isbuiltin(member := getattr(value, attribute)):
                break
            value = member
    return _relative_if_nearby(value, scope.get("__file__"))


def _relative_if_nearby(value: object, file: object) -> object:
    """A path in or above the file's folder as a relative one, since it moves with the project."""
    if isinstance(value, str | os.PathLike) and isinstance(file, str) and os.path.isabs(value):
        path, folder = Path(value), Path(file).parent
        if path.is_relative_to(folder) or (folder.is_relative_to(path) and path != path.parent):
            return os.path.relpath(path, folder)
    return value
