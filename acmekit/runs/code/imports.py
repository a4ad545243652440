"""Finds the user's own modules that a file imports, without importing any."""

import ast
import functools
import importlib.util
import re
import sys
import weakref
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from acmekit import ownership, references
from acmekit.runs.code import syntax

MAX_FILES = 500

_ENTRY_POINT = re.compile(r"([A-Za-z_][\w.]*):[\w./-]+")
_IMPORT_FUNCTIONS = ("import_module", "__import__")
# Each loaded module's spec, which a reload replaces, and its source when that spec was first seen.
_FIRST_SEEN: weakref.WeakKeyDictionary[ModuleType, tuple[object, bytes]] = weakref.WeakKeyDictionary()


class Imports(NamedTuple):
    """What some code imports.

    Attributes:
        modules: Dotted names, from import statements, `import_module("name")` and entry points ("module:Class").
        has_computed_name: Whether it also imports by a name that it computes as it runs.
    """

    modules: list[str]
    has_computed_name: bool


def root_of(file: Path, package: str) -> Path:
    """The folder from which a file is imported, given the dotted name of its package, or "" if it is in none."""
    return file.parents[len(package.split(".")) if package else 0]


def module_name(name: Path) -> str:
    """The dotted name of the module or package at this path under an import root."""
    return ".".join(name.with_suffix("").parts).removesuffix(".__init__")


def source_as_loaded(path: Path, name: str) -> bytes:
    """A file's source as this process runs it, however the file has been edited since. `name` is its module's."""
    for key in (references.file_module_name(path), name, "__main__"):
        module = sys.modules.get(key)
        if module is not None and Path(getattr(module, "__file__", None) or "").resolve() == path.resolve():
            if module not in _FIRST_SEEN or _FIRST_SEEN[module][0] is not module.__spec__:
                _FIRST_SEEN[module] = module.__spec__, path.read_bytes()
            return _FIRST_SEEN[module][1]
    return path.read_bytes()


def sources_needed(file: Path, package: str) -> dict[str, bytes]:
    """The source of a file and of all the user's modules that it may load, by their paths under an import root."""
    root = root_of(file, package)
    name = file.relative_to(root).as_posix()
    own = source_as_loaded(file, module_name(Path(name)))
    found = sources_of([package, *_imports_of_file(own, name).modules], root) | {name: own}
    if any(_imports_of_file(source, name).has_computed_name for name, source in found.items()):
        found = sources_of(_loaded_from(root), root) | found
    return found


def sources_of(modules: Iterable[str], root: Path | None = None) -> dict[str, bytes]:
    """The source of those of these modules that are the user's, and of all that they import, directly or not."""
    found: dict[str, bytes] = {}
    waiting, seen = list(modules), set()
    while waiting and len(found) < MAX_FILES:
        module = waiting.pop()
        if module in seen:
            continue
        seen.add(module)
        waiting.append(module.rpartition(".")[0])
        if place := _find(module, root):
            name, path = place
            found[name] = source_as_loaded(path, module)
            waiting += _imports_of_file(found[name], name).modules
    return found


def imports_in(code: Iterable[ast.AST], package: str) -> Imports:
    """What this code imports, when it is in a module of this package."""
    modules, has_computed_name = [], False
    for node in (inner for outer in code for inner in ast.walk(outer)):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package.split(".") if package else ()):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            modules += [module, *(f"{module}.{alias.name}" for alias in node.names)]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            if match := _ENTRY_POINT.fullmatch(node.value):
                modules.append(match[1])
        elif isinstance(node, ast.Call) and node.args and ast.unparse(node.func).endswith(_IMPORT_FUNCTIONS):
            name = getattr(node.args[0], "value", None)
            if isinstance(name, str) and not name.startswith("."):
                modules.append(name)
            else:
                has_computed_name = True
        elif isinstance(node, ast.keyword) and node.arg == "entry_point" and isinstance(node.value, ast.JoinedStr):
            has_computed_name = True
    return Imports(modules, has_computed_name)


@functools.lru_cache(maxsize=MAX_FILES)
def _imports_of_file(source: bytes, name: str) -> Imports:
    return imports_in([syntax.parse(source)], ".".join(Path(name).parent.parts))


def _loaded_from(root: Path) -> list[str]:
    """The loaded modules with files in this folder, any of which a computed name may have stood for."""
    # Not `isinstance`, as a lazy module would be loaded by a look at its attributes.
    modules = {name: module for name, module in list(sys.modules.items()) if type(module) is ModuleType}
    return [name for name, module in modules.items() if str(vars(module).get("__file__")).startswith(f"{root}/")]


def _find(module: str, root: Path | None) -> tuple[str, Path] | None:
    """The path of a module under its import root, and on the disk. None unless it is the user's."""
    top = module.partition(".")[0]
    if not top or top == "__main__" or top in sys.builtin_module_names:
        return None
    roots = [Path(folder).absolute() for folder in (root, *sys.path) if folder is not None]
    if file := getattr(sys.modules.get(top), "__file__", None):
        if not ownership.is_users_file(file):
            return None
        roots.insert(0, Path(file).parents[1 if file.endswith("__init__.py") else 0])
    stem = module.replace(".", "/")
    for folder in roots:
        for name in (f"{stem}/__init__.py", f"{stem}.py"):
            if ownership.is_users_file(folder / name) and (folder / name).is_file():
                return name, folder / name
    return None
