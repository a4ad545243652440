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
import symtable
import sys
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import cloudpickle

from acmekit import references
from acmekit.errors import UsageError, one_line
from acmekit.runs.code import kept

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
_ASSIGNMENTS = (ast.Assign, ast.AnnAssign)
_SETUP = re.compile(r"(sys\.path|os\.environ|jax\.config)\b|(\w+\.)*register(_envs)?\(")
_COMMAND_LINE = ("parse_args", "parse_known_args", "argv", "FLAGS", "input", "cli", "docopt")
_OWN_ENTRY_POINT = re.compile(r"(?:'__main__|f'\{__name__\}|__name__ \+ '):(\w+)'")
_OVERWRITING = re.compile(r"open\(.*'w[bt+]*'")
_TRAINING = re.compile(r"(acmekit\.(\w+\.)?)?(run|make_launchpad_program)")

_is_loading = contextvars.ContextVar("is_loading", default=False)
_already_run: dict[str, set[tuple[int, int]]] = collections.defaultdict(set)


def refuse_while_loading() -> None:
    """Raises `UsageError` if a script's definitions are being loaded, which must never start a run."""
    if _is_loading.get():
        raise UsageError("loading it would train again.")


def check(path: Path, name: str) -> None:
    """Raises `UsageError`, with the reason, if `load` could not give this definition. It runs nothing."""
    _statements_for(path, name)


def registers(path: Path, name: str) -> bool:
    """Whether anything that `load` would run for this definition registers an environment."""
    return any("register" in ast.unparse(statement) for statement in _statements_for(path, name))


def load(path: Path, name: str, package: str) -> object:
    """The definition of `name` in a script. Its import root must be on `sys.path`."""
    code = kept.in_use()
    source = code.copy_of(path) if code else path
    statements = _statements_for(source, name)
    module_name = references.SCRIPT_MODULE + hashlib.sha256(os.fsencode(source) + source.read_bytes()).hexdigest()[:12]
    if module_name not in sys.modules:
        module = sys.modules[module_name] = types.ModuleType(module_name)
        module.__file__, module.__package__ = str(path), package
        cloudpickle.register_pickle_by_value(module)  # Another process could not import it by this name.
    names = vars(sys.modules[module_name])
    # What an earlier definition needed is shared with this one, as it was in the script.
    new = [each for each in statements if isinstance(each, _IMPORTS) or _place(each) not in _already_run[module_name]]
    token = _is_loading.set(True)
    try:
        exec(compile(ast.Module(new, []), source, "exec"), names)
        _already_run[module_name].update(map(_place, new))
        return names[name]
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot load {name} from {path}: {one_line(error)}") from error
    finally:
        _is_loading.reset(token)


def _place(statement: ast.stmt) -> tuple[int, int]:
    return statement.lineno, statement.col_offset


def _statements_for(path: Path, name: str) -> list[ast.stmt]:
    try:
        script = _Script(ast.parse(path.read_bytes(), path))
    except (OSError, SyntaxError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    if name not in script.setters:
        raise UsageError(f"{path} does not define {name} at its top level.")
    needed = {statement for setter in script.setters[name] for statement in script.needs(setter, name)}
    for statement in filter(script.is_setup, script.statements):
        try:
            needed |= script.needs(statement)
        except UsageError:  # It belongs to the training.
            continue
    return [statement for statement in script.statements if statement in needed]


class _Script:
    """A script's top-level statements, with those under `if __name__ == "__main__"`, and the names that they set."""

    def __init__(self, tree: ast.Module) -> None:
        statements = _flattened(tree.body)
        self.statements = [_EntryPoints().visit(each) if _prepares(each) else each for each in statements]
        self.setters: dict[str, list[ast.stmt]] = collections.defaultdict(list)
        nodes = list(ast.walk(tree))
        self._used = {node.id for node in nodes if isinstance(node, ast.Name)}
        imported = {name for node in nodes if isinstance(node, _IMPORTS) for name in _names_set(node)}
        self._declared_global = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
        for statement in self.statements:
            for name in _names_set(statement) | (_names_changed(statement) - imported):
                self.setters[name].append(statement)

    def is_setup(self, statement: ast.stmt) -> bool:
        """Whether a statement is there for its effect on imports or on Gymnasium's registry."""
        if isinstance(statement, _IMPORTS):
            return not _names_set(statement) & self._used
        return _prepares(statement)

    def needs(self, first: ast.stmt, name: str | None = None) -> set[ast.stmt]:
        """A statement, which sets `name`, and all that it depends on. Raises `UsageError` if they cannot be rerun."""
        needed, waiting = set(), [(first, name)]
        while waiting:
            statement, name = waiting.pop()
            if name and not self._is_definition(name, statement):
                raise UsageError(f"it depends on `{name}`, which the script sets as it runs (line {statement.lineno}).")
            if statement not in needed:
                needed.add(statement)
                names = sorted(_names_read(statement))
                if lost := [each for each in names if each in self._declared_global and each not in self.setters]:
                    raise UsageError(f"it depends on `{lost[0]}`, which the script sets as it runs.")
                waiting += [(setter, each) for each in names for setter in self.setters.get(each, ())]
        return needed

    def _is_definition(self, name: str, statement: ast.stmt) -> bool:
        if not isinstance(statement, _IMPORTS) and len(self.setters[name]) > 1:
            return False
        return _only_defines(statement)


class _EntryPoints(ast.NodeTransformer):
    """Turns `"__main__:Task"` into `Task`, as another program is `__main__` by the time of loading."""

    def visit(self, node: ast.AST) -> Any:
        """The node with its entry points replaced."""
        if isinstance(node, ast.expr) and (match := _OWN_ENTRY_POINT.fullmatch(ast.unparse(node))):
            return ast.copy_location(ast.Name(match[1], ast.Load()), node)
        return self.generic_visit(node)


def _prepares(statement: ast.stmt) -> bool:
    """Whether a statement prepares imports or registers an environment, perhaps under a condition."""
    if isinstance(statement, ast.Try | ast.If):
        return any(map(_prepares, statement.body)) and _only_defines(statement)
    return isinstance(statement, ast.Expr | ast.Assign) and bool(_SETUP.match(ast.unparse(statement)))


def _flattened(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        if isinstance(statement, ast.If) and "'__main__'" in ast.unparse(statement.test):
            yield from statement.body
        else:
            yield statement


def _only_defines(statement: ast.stmt) -> bool:
    """Whether running a statement again would define the same, and not train, empty a file or read flags."""
    if isinstance(statement, _ASSIGNMENTS) and _OVERWRITING.search(ast.unparse(statement)):
        return False
    if isinstance(statement, ast.Try | ast.If):
        handlers = [inner for handler in getattr(statement, "handlers", ()) for inner in handler.body]
        inner = [*statement.body, *handlers, *statement.orelse]
        if not all(isinstance(each, ast.Pass) or _prepares(each) or _only_defines(each) for each in inner):
            return False
    elif not isinstance(statement, _DEFINITIONS + _IMPORTS + _ASSIGNMENTS):
        return False
    for node in ast.walk(statement):
        if isinstance(node, ast.Call) and _TRAINING.fullmatch(ast.unparse(node.func)):
            return False
        if isinstance(node, ast.Attribute) and node.attr in _COMMAND_LINE:
            return False
    return not _names_read(statement).intersection(_COMMAND_LINE)


def _scopes(table: symtable.SymbolTable) -> Iterator[symtable.SymbolTable]:
    yield table
    for child in table.get_children():
        yield from _scopes(child)


def _symbols(statement: ast.stmt) -> symtable.SymbolTable:
    return symtable.symtable(ast.unparse(statement), "statement", "exec")


def _names_read(statement: ast.stmt) -> set[str]:
    """The globals that a statement reads, at once or when its functions are called."""
    top = _symbols(statement)
    names = set()
    for scope in _scopes(top):
        for symbol in scope.get_symbols():
            # A class body reads the global in `size = size`.
            if symbol.is_referenced() and (scope is top or symbol.is_global() or isinstance(scope, symtable.Class)):
                names.add(symbol.get_name())
    return names


def _names_set(statement: ast.stmt) -> set[str]:
    if isinstance(statement, _IMPORTS):
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
    return {each.get_name() for each in _symbols(statement).get_symbols() if each.is_assigned() or each.is_imported()}


def _names_changed(statement: ast.stmt) -> set[str]:
    """The globals that a statement changes in place, as `sizes[0] = 1` and `sizes.append(1)` do."""
    if isinstance(statement, _DEFINITIONS):
        return set()
    changed: set[str] = set()
    target: ast.AST | None
    for node in ast.walk(statement):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            target = node.value.func if isinstance(node.value.func, ast.Attribute) else None
        else:
            is_stored = isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)
            target = node if is_stored else None
        while isinstance(target, ast.Attribute | ast.Subscript):
            target = target.value
        if isinstance(target, ast.Name):
            changed.add(target.id)
    return changed
