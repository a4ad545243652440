"""Reads Python source without running it: its hash, and the top-level statements that a definition depends on."""

import ast
import collections
import functools
import hashlib
import re
import symtable
from collections.abc import Iterable, Iterator, Sequence

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)

_SETUP_CALL = re.compile(r"(sys\.path|os\.environ|jax\.config)\b|(\w+\.)*register(_envs)?\(")


@functools.lru_cache(maxsize=512)
def parse(source: bytes | str) -> ast.Module:
    """The syntax tree of a file, without its docstrings, for reading only. Invalid source has an empty tree."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # It is being edited, or is never really imported.
        return ast.Module([], [])
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *DEFINITIONS)) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return tree


def syntax_hash(nodes: Iterable[ast.AST]) -> str:
    """A hash of some code, which comments and layout do not change."""
    return hashlib.sha256("".join(map(ast.dump, nodes)).encode()).hexdigest()


class TopLevel:
    """A file's top-level statements, including those under `if __name__ == "__main__"`.

    Attributes:
        statements: All of them, in order.
        setters: The statements that assign each global, or change it in place.
        declared_global: The names that some function declares `global`.
    """

    def __init__(self, tree: ast.Module) -> None:
        self.statements = list(_with_main_block(tree.body))
        nodes = list(ast.walk(tree))
        self.declared_global = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
        self._used = {node.id for node in nodes if isinstance(node, ast.Name)}
        imported = {name for node in nodes if isinstance(node, IMPORTS) for name in _names_set(node)}
        self.setters: dict[str, list[ast.stmt]] = collections.defaultdict(list)
        for statement in self.statements:
            for name in _names_set(statement) | (_names_changed(statement) - imported):
                self.setters[name].append(statement)

    def dependencies(self, names: Iterable[str]) -> list[str]:
        """These globals, and then all those that their setters read, directly or not."""
        found = sorted(names)
        for name in found:  # It grows as it is read.
            for setter in self.setters.get(name, ()):
                found += sorted(names_read(setter).difference(found))
        return found

    def setters_of(self, names: Iterable[str]) -> list[ast.stmt]:
        """The statements that set any of these globals, in order."""
        setters = {setter for name in names for setter in self.setters.get(name, ())}
        return [statement for statement in self.statements if statement in setters]

    def imports_for_effect(self) -> list[ast.stmt]:
        """The imports whose names the file never uses, such as one that registers environments, or `import *`."""
        return [each for each in self.statements if isinstance(each, IMPORTS) and not _names_set(each) & self._used]


def is_setup(statement: ast.stmt) -> bool:
    """Whether a statement prepares imports or JAX, or registers an environment, perhaps under a condition."""
    if isinstance(statement, ast.Try | ast.If):
        return any(map(is_setup, statement.body))
    return isinstance(statement, ast.Expr | ast.Assign) and bool(_SETUP_CALL.match(ast.unparse(statement)))


def names_read(statement: ast.stmt) -> set[str]:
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
    if isinstance(statement, IMPORTS):
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
    return {each.get_name() for each in _symbols(statement).get_symbols() if each.is_assigned() or each.is_imported()}


def _names_changed(statement: ast.stmt) -> set[str]:
    """The globals that a statement changes in place, as `sizes[0] = 1` and `sizes.append(1)` do."""
    if isinstance(statement, DEFINITIONS):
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


def _with_main_block(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        if isinstance(statement, ast.If) and "'__main__'" in ast.unparse(statement.test):
            yield from statement.body
        else:
            yield statement


def _symbols(statement: ast.stmt) -> symtable.SymbolTable:
    return symtable.symtable(ast.unparse(statement), "statement", "exec")


def _scopes(table: symtable.SymbolTable) -> Iterator[symtable.SymbolTable]:
    yield table
    for child in table.get_children():
        yield from _scopes(child)
