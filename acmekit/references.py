"""Names for users' code: `package.module:name` and `file.py:name`."""

import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from acmekit.errors import AcmekitError, UsageError, one_line, suggest
from acmekit.ownership import is_users_file

__all__: list[str] = []

FILE_MODULE = "acmekit_file_"
SCRIPT_MODULE = "__acmekit_script_"


def resolve(reference: str) -> Any:
    """The object that a reference names. Its module or file is imported."""
    where, _, name = reference.rpartition(":")
    module = module_at(where)
    if not hasattr(module, name):
        names = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise UsageError(f"{where} defines no {name!r}. {suggest(name, names, 'It has: ' + ', '.join(names))}")
    return getattr(module, name)


def module_at(where: str) -> ModuleType:
    """Imports the part of a reference before its colon: a module's name, or a file's path."""
    try:
        return _import_file(Path(where)) if where.endswith(".py") else _import_module(where)
    except AcmekitError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot import {where}: {one_line(error)}") from error


def _import_module(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:  # `python -m` looks there, and a console script should too.
        sys.path.append(os.getcwd())
    return importlib.import_module(name)


def file_module_name(path: Path) -> str:
    """The name in `sys.modules` of a file that is imported by its path."""
    return FILE_MODULE + hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:12]


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve()
    name = file_module_name(path)
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.find_spec(name)  # A run's copy of the file, while that is in use.
    if spec is None and path.is_file():
        spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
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
    """The reference to a class or function, if it is at the top level of a module. A script is named by its path."""
    module = sys.modules.get(getattr(thing, "__module__", None) or "")
    if module is None:
        return None
    name = getattr(thing, "__qualname__", "")
    if getattr(module, name, None) is not thing:  # It may have been assigned to a name, as a lambda can be.
        name = next((key for key, value in vars(module).items() if value is thing), "")
    if not name:
        return None
    # Runs record an agent by its package, so that the files inside the package are free to change.
    package = module.__package__ or ""
    if package.startswith("acmekit.builders.") and getattr(sys.modules[package], name, None) is thing:
        return f"{package}:{name}"
    path = getattr(module, "__file__", None) or ""
    if is_script(module):
        return f"{os.path.abspath(path)}:{name}" if os.path.isfile(path) and is_users_file(path) else None
    is_loose_file = not package and path and (is_users_file(path) or module.__name__.startswith(FILE_MODULE))
    return f"{path if is_loose_file else module.__name__}:{name}"


def is_script(module: ModuleType | None) -> bool:
    """Whether a module is the program that is running, or holds definitions that were loaded from such a program."""
    return module is not None and module.__name__.startswith(("__main__", "__mp_main__", SCRIPT_MODULE))


def is_users(thing: object) -> bool:
    """Whether a module, class or function was defined by the user: in a file of theirs, a notebook or a prompt."""
    if inspect.isfunction(thing):
        names = thing.__globals__
    else:
        module = thing if inspect.ismodule(thing) else sys.modules.get(getattr(thing, "__module__", None) or "")
        names = vars(module) if module else {}
    return names.get("__name__") == "__main__" or is_users_file(names.get("__file__") or "")


def accepts(function: Callable[..., object], *args: object, **kwargs: object) -> bool:
    """Whether a call with these arguments would match the function's parameters."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # A partial with a wrong argument, or a built-in function that does not say what it takes.
        return inspect.isbuiltin(function)
    return True
