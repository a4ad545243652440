"""Finds the user's own modules that a file imports, without importing any."""

import ast
import functools
import hashlib
import importlib.util
import re
import sys
import weakref
from pathlib import Path
from types import ModuleType

from acmekit import references

MAX_FILES = 500

_ENTRY_POINT = re.compile(r"([A-Za-z_][\w.]*):[\w./-]+")
_IMPORTERS = ("import_module", "__import__")
# Each loaded module's spec, which a reload replaces, and its source when that spec was first seen.
_FIRST_SEEN: weakref.WeakKeyDictionary[ModuleType, tuple[object, bytes]] = weakref.WeakKeyDictionary()


def root_of(file: Path, package: str) -> Path:
    """The folder from which a file is imported, given the dotted name of its package, or "" if it is in none."""
    return file.parents[len(package.split(".")) if package else 0]


def module_name(name: Path) -> str:
    """The dotted name of the module or package at this path under an import root."""
    return ".".join(name.with_suffix("").parts).removesuffix(".__init__")


def sources_needed(file: Path, package: str) -> dict[str, bytes]:
    """The source of a file and of all the user's modules that it may load, as this process runs them."""
    return {name: _as_loaded(name, path) for name, path in _files_needed(file, package, by_text=True).items()}


def _as_loaded(name: str, path: Path) -> bytes:
    """A file's source. A module goes on running what it was loaded from, however its file is edited between runs."""
    for key in (references.file_module_name(path), module_name(Path(name)), "__main__"):
        module = sys.modules.get(key)
        if module is not None and Path(getattr(module, "__file__", None) or "").resolve() == path.resolve():
            if module not in _FIRST_SEEN or _FIRST_SEEN[module][0] is not module.__spec__:
                _FIRST_SEEN[module] = module.__spec__, path.read_bytes()
            return _FIRST_SEEN[module][1]
    return path.read_bytes()


def _files_needed(file: Path, package: str, by_text: bool = False) -> dict[str, Path]:
    """A file and the user's modules that it imports, directly or not, by their paths under an import root.

    With `by_text`, also those that are imported by a name in a string, as an environment's entry point is.
    """
    root = root_of(file, package)

    def names_in(name: str, path: Path) -> list[str]:
        source = _as_loaded(name, path) if by_text else path.read_bytes()
        names = list(_imported_names(source, ".".join(Path(name).parent.parts)))
        if by_text:
            named, has_computed_name = _named_in_text(source)
            names += [*named, *(_loaded_from(root) if has_computed_name else ())]
        return names

    name = file.relative_to(root).as_posix()
    found = {name: file}
    waiting = [package, *names_in(name, file)]
    seen = set()
    while waiting and len(found) < MAX_FILES:
        module = waiting.pop()
        if module in seen:
            continue
        seen.add(module)
        if "." in module:
            waiting.append(module.rpartition(".")[0])
        name, path = _find(module, root)
        if path and name not in found:
            found[name] = path
            waiting += names_in(name, path)
    return found


def _loaded_from(root: Path) -> list[str]:
    """The loaded modules with files in this folder, any of which a computed name may have stood for."""
    files = {name: vars(module).get("__file__") for name, module in list(sys.modules.items()) if _is_module(module)}
    return [name for name, file in files.items() if isinstance(file, str) and file.startswith(f"{root}/")]


def _is_module(module: object) -> bool:
    return type(module) is ModuleType  # A lazy one would be loaded by a look at its attributes.


def syntax_hash(module: str) -> str | None:
    """A hash of one of the user's modules and its imports, which comments and layout do not change. Else None."""
    name, path = _find(module)
    if path is None:
        return None
    files = _files_needed(path, ".".join(Path(name).parent.parts))
    dumps = sorted(_hash_of_syntax(file.read_bytes()) for file in files.values())
    return hashlib.sha256("".join(dumps).encode()).hexdigest()


def _find(module: str, root: Path | None = None) -> tuple[str, Path | None]:
    """Where a module of the user's is, under an import root and on the disk. The latter is None for any other."""
    top, *rest = module.split(".")
    if not top or top == "__main__" or top in sys.builtin_module_names:
        return "", None
    if top in sys.modules:
        file = getattr(sys.modules[top], "__file__", None)
        if file and not references.is_users_file(file):
            return "", None
        roots = [Path(file).parents[1 if file.endswith("__init__.py") else 0]] if file else []
    else:
        roots = []
    roots += [Path(folder).absolute() for folder in (root, *sys.path) if folder is not None]
    stem = "/".join([top, *rest])
    for folder in roots:
        for name in (f"{stem}/__init__.py", f"{stem}.py"):
            if references.is_users_file(folder / name) and (folder / name).is_file():
                return name, folder / name
    return "", None


@functools.lru_cache(maxsize=MAX_FILES)
def _hash_of_syntax(source: bytes) -> str:
    return hashlib.sha256(ast.dump(_parse(source)).encode()).hexdigest()


def _parse(source: bytes) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # It is being edited, or is never really imported.
        return ast.Module([], [])


@functools.lru_cache(maxsize=MAX_FILES)
def _imported_names(source: bytes, package: str) -> tuple[str, ...]:
    names = []
    for node in ast.walk(_parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package.split(".") if package else ()):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [module, *(f"{module}.{alias.name}" for alias in node.names)]
    return tuple(names)


@functools.lru_cache(maxsize=MAX_FILES)
def _named_in_text(source: bytes) -> tuple[tuple[str, ...], bool]:
    """The modules that strings name, as in "module:Class" or `import_module("module")`, and if any name is computed."""
    names, has_computed_name = [], False
    for node in ast.walk(_parse(source)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            if match := _ENTRY_POINT.fullmatch(node.value):
                names.append(match[1])
        elif isinstance(node, ast.Call) and node.args and ast.unparse(node.func).endswith(_IMPORTERS):
            name = getattr(node.args[0], "value", None)
            if isinstance(name, str) and not name.startswith("."):
                names.append(name)
            else:
                has_computed_name = True
        elif isinstance(node, ast.keyword) and node.arg == "entry_point" and isinstance(node.value, ast.JoinedStr):
            has_computed_name = True
    return tuple(names), has_computed_name
