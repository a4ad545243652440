"""Names for users' code: `package.module:name` and `file.py:name`."""

import hashlib
import importlib
import importlib.util
import inspect
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, TypedDict

import cloudpickle

from acmekit.errors import AcmekitError, UsageError, one_line, suggest

__all__: list[str] = []

FILE_MODULE = "acmekit_file_"


class SourceFile(TypedDict):
    """The file that defined a class or function, as it was when a run began."""

    file: str
    sha256: str
    git_commit: str | None


def resolve(reference: str) -> Any:
    """The object that a reference names. Its module or file is imported."""
    where, _, name = reference.rpartition(":")
    try:
        module = _import_file(Path(where)) if where.endswith(".py") else _import_module(where)
    except AcmekitError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot import {where}: {one_line(error)}") from error
    if not hasattr(module, name):
        names = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise UsageError(f"{where} defines no {name!r}. {suggest(name, names, 'It has: ' + ', '.join(names))}")
    return getattr(module, name)


def _import_module(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:  # `python -m` looks there, and a console script should too.
        sys.path.append(os.getcwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve()
    name = FILE_MODULE + hashlib.sha256(os.fsencode(path)).hexdigest()[:12]
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UsageError(f"there is no file {path}. Check the path before the colon.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:  # The file may import its neighbours.
        sys.path.append(str(path.parent))
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    cloudpickle.register_pickle_by_value(module)  # Another process could not import it by this name.
    return module


def reference_to(thing: object) -> str | None:
    """The reference by which another process can import a class or function, if there is one."""
    name = getattr(thing, "__qualname__", "")
    module = sys.modules.get(getattr(thing, "__module__", ""))
    if module is None or module.__name__ == "__main__" or getattr(module, name, None) is not thing:
        return None
    # Runs record an agent by its package, so that the files inside the package are free to change.
    package = module.__package__ or ""
    if package.startswith("acmekit.builders.") and getattr(sys.modules[package], name, None) is thing:
        return f"{package}:{name}"
    path = getattr(module, "__file__", None)
    is_loose_file = not package and path and "site-packages" not in path
    return f"{path if is_loose_file else module.__name__}:{name}"


def provenance(thing: object) -> SourceFile | None:
    """The file that defines a class or function, its hash and its git commit. None for acmekit's own code."""
    path = getattr(inspect.getmodule(thing), "__file__", None)
    if path is None or not os.path.isfile(path) or Path(path).is_relative_to(Path(__file__).parent):
        return None
    try:
        command = ["git", "-C", str(Path(path).parent), "rev-parse", "--verify", "--quiet", "HEAD"]
        commit = subprocess.run(command, capture_output=True, text=True, timeout=10, check=False).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        commit = ""
    return {"file": os.path.abspath(path), "sha256": file_hash(Path(path)), "git_commit": commit or None}


def file_hash(path: Path) -> str:
    """The SHA-256 of a file's content, in hexadecimal."""
    return hashlib.sha256(path.read_bytes()).hexdigest()


def accepts(function: Callable[..., object], *args: object, **kwargs: object) -> bool:
    """Whether a call with these arguments would match the function's parameters."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True
