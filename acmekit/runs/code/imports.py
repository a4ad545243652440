"""Finds the user's own modules that a file imports, without importing any."""

import ast
import functools
import hashlib
import importlib.util
import sys
from pathlib import Path

from acmekit import references

MAX_FILES = 500


def root_of(file: Path, package: str) -> Path:
    """The folder from which a file is imported, given the dotted name of its package, or "" if it is in none."""
    return file.parents[len(package.split(".")) if package else 0]


def files_needed(file: Path, package: str) -> dict[str, Path]:
    """A file and the user's modules that it imports, directly or not, by their paths under an import root."""
    root = root_of(file, package)
    found = {file.relative_to(root).as_posix(): file}
    waiting = [package, *_imported_names(file.read_bytes(), package)]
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
            waiting += _imported_names(path.read_bytes(), ".".join(Path(name).parent.parts))
    return found


def syntax_hash(module: str) -> str | None:
    """A hash of one of the user's modules and its imports, which comments and layout do not change. Else None."""
    name, path = _find(module)
    if path is None:
        return None
    files = files_needed(path, ".".join(Path(name).parent.parts))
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
