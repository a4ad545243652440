"""Loads one definition from a training script, without running the script again.

Only the top-level statements that the definition needs are run: imports, functions, classes and assignments, and
those that prepare imports or register environments.
"""

import ast
import collections
import contextvars
import hashlib
import os
import re
import sys
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import cloudpickle

from acmekit import references
from acmekit.errors import UsageError, one_line
from acmekit.runs.code import syntax

_ASSIGNMENTS = (ast.Assign, ast.AnnAssign)
# What a statement must not do when it is run again: read the command line, empty a file, or train.
_COMMAND_LINE = ("parse_args", "parse_known_args", "argv", "FLAGS", "input", "cli", "docopt")
_OVERWRITING = re.compile(r"open\(.*'w[bt+]*'")
_TRAINING = re.compile(r"(acmekit\.(\w+\.)?)?(run|make_launchpad_program)")
_OWN_ENTRY_POINT = re.compile(r"(?:'__main__|f'\{__name__\}|__name__ \+ '):(\w+)'")

_is_loading = contextvars.ContextVar("is_loading", default=False)
_already_run: dict[str, set[tuple[int, int]]] = collections.defaultdict(set)
"""By module, the line and column of each statement that has been run."""


def load(path: Path, name: str, package: str, copy: Path | None = None) -> object:
    """The definition of `name` in a script, whose import root must be on `sys.path`.

    Args:
        path: The script.
        name: A class, function or variable at its top level.
        package: The dotted name of the script's package, or "".
        copy: A file to take the source from, in place of `path`.
    """
    source = copy or path
    statements = statements_for(source, name)
    module_name = references.SCRIPT_MODULE + hashlib.sha256(os.fsencode(source) + source.read_bytes()).hexdigest()[:12]
    if module_name not in sys.modules:
        module = sys.modules[module_name] = types.ModuleType(module_name)
        module.__file__, module.__package__ = str(path), package
        cloudpickle.register_pickle_by_value(module)  # Another process could not import it by this name.
    names, done = vars(sys.modules[module_name]), _already_run[module_name]
    # What an earlier definition needed is shared with this one, as it was in the script.
    new = [each for each in statements if isinstance(each, syntax.IMPORTS) or _position(each) not in done]
    token = _is_loading.set(True)
    try:
        exec(compile(ast.Module(new, []), source, "exec"), names)
        done.update(map(_position, new))
        return names[name]
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot load {name} from {path}: {one_line(error)}") from error
    finally:
        _is_loading.reset(token)


def refuse_while_loading() -> None:
    """Raises `UsageError` if a script's definitions are being loaded, which must never start a run."""
    if _is_loading.get():
        raise UsageError("loading it would train again.")


def statements_for(path: Path, name: str) -> list[ast.stmt]:
    """The statements that `load` runs for a definition. Raises `UsageError`, with the reason, if it cannot load it."""
    try:
        script = syntax.TopLevel(ast.parse(path.read_bytes(), path))
    except (OSError, SyntaxError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    if name not in script.setters:
        raise UsageError(f"{path} does not define {name} at its top level.")
    names = script.dependencies([name])
    if variable := _set_at_run_time(script, names):
        setters = script.setters.get(variable)
        line = f" (line {setters[-1].lineno})" if setters else ""
        raise UsageError(f"it depends on `{variable}`, which the script sets as it runs{line}.")
    needed = {*script.setters_of(names), *script.imports_for_effect()}
    for statement in filter(_is_repeatable_setup, script.statements):
        names = script.dependencies(syntax.names_read(_OwnEntryPoints().visit(statement)))
        if not _set_at_run_time(script, names):  # Or else it belongs to the training.
            needed |= {statement, *script.setters_of(names)}
    return [statement for statement in script.statements if statement in needed]


def _position(statement: ast.stmt) -> tuple[int, int]:
    return statement.lineno, statement.col_offset


def _set_at_run_time(script: syntax.TopLevel, names: Iterable[str]) -> str | None:
    """The first of these globals that could get another value if only its own statements were run again."""
    for name in names:
        setters = script.setters.get(name, [])
        if not setters and name in script.declared_global:
            return name
        is_set_twice = len(setters) > 1 and not all(isinstance(setter, syntax.IMPORTS) for setter in setters)
        if is_set_twice or not all(map(_only_defines, setters)):
            return name
    return None


def _is_repeatable_setup(statement: ast.stmt) -> bool:
    is_conditional = isinstance(statement, ast.Try | ast.If)
    return syntax.is_setup(statement) and (not is_conditional or _only_defines(statement))


def _only_defines(statement: ast.stmt) -> bool:
    """Whether running a statement again would define the same, and not train, empty a file or read flags."""
    if isinstance(statement, _ASSIGNMENTS) and _OVERWRITING.search(ast.unparse(statement)):
        return False
    if isinstance(statement, ast.Try | ast.If):
        handlers = [inner for handler in getattr(statement, "handlers", ()) for inner in handler.body]
        inner = [*statement.body, *handlers, *statement.orelse]
        if not all(isinstance(each, ast.Pass) or _is_repeatable_setup(each) or _only_defines(each) for each in inner):
            return False
    elif not isinstance(statement, syntax.DEFINITIONS + syntax.IMPORTS + _ASSIGNMENTS):
        return False
    for node in ast.walk(statement):
        if isinstance(node, ast.Call) and _TRAINING.fullmatch(ast.unparse(node.func)):
            return False
        if isinstance(node, ast.Attribute) and node.attr in _COMMAND_LINE:
            return False
    return not syntax.names_read(statement).intersection(_COMMAND_LINE)


class _OwnEntryPoints(ast.NodeTransformer):
    """Turns `"__main__:Task"` into `Task` in place, as another program is `__main__` by the time of loading."""

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.expr) and (match := _OWN_ENTRY_POINT.fullmatch(ast.unparse(node))):
            return ast.copy_location(ast.Name(match[1], ast.Load()), node)
        return self.generic_visit(node)
