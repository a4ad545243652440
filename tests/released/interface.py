"""Describes the Python interface of the installed acmekit, and finds where it breaks a recorded one.

A description maps each public name to its members. A member is a parameter list, written as in Python, or
`ATTRIBUTE`. The member `()` is the call of the name itself, and `is a X` says that a class derives from X.
"""

import ast
import dataclasses
import importlib
import inspect
import textwrap
import types
from typing import NamedTuple

from acmekit import replay

ATTRIBUTE = "attribute"
MODULES = [
    "acmekit",
    "acmekit.actors",
    "acmekit.adders",
    "acmekit.builders",
    "acmekit.cli",
    "acmekit.envs",
    "acmekit.errors",
    "acmekit.launch",
    "acmekit.learners",
    "acmekit.losses",
    "acmekit.losses.dqn",
    "acmekit.losses.impala",
    "acmekit.losses.maddpg",
    "acmekit.losses.r2d2",
    "acmekit.losses.sac",
    "acmekit.networks",
    "acmekit.replay",
    "acmekit.replay.recipes",
    "acmekit.reports",
    "acmekit.runs",
    "acmekit.settings",
    "acmekit.specs",
    "acmekit.testing",
    "acmekit.trees",
    "acmekit.types",
]
DEPENDS_ON_REVERB = [
    "acmekit.launch.RunOptions",
    "acmekit.replay.Client",
    "acmekit.replay.Table",
]
SPECIAL_METHODS = ["__enter__", "__exit__", "__getitem__", "__iter__", "__len__", "__next__"]


def describe():
    """The members of every name in the `__all__` of `MODULES`."""
    public = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            path = f"{module.__name__}.{name}"
            if path != "acmekit.replay.Client" or replay.has_reverb():
                public[path] = getattr(module, name)
    classes = [value for value in public.values() if inspect.isclass(value)]
    return {path: members_of(value, classes) for path, value in public.items()}


def members_of(value, public_classes=(), package="acmekit"):
    """What callers can rely on in one object. Of another package's, that is only its name."""
    if not callable(value) or _package_of(value) != package:
        return {}
    members = {"()": _parameter_list(value)}
    if inspect.isclass(value):
        members |= _class_members(value, package)
        for base in value.__mro__[1:-1]:
            if base in public_classes or _package_of(base) not in (package, "abc", "typing", "collections"):
                members[f"is a {_package_of(base)}.{base.__name__}"] = ATTRIBUTE
    return members


def _package_of(value):
    return getattr(value, "__module__", "").partition(".")[0]


def _class_members(cls, package):
    names = set()
    for base in cls.__mro__:
        if _package_of(base) == package:
            names.update(vars(base), _assigned_to_self(base))
    if dataclasses.is_dataclass(cls):
        names.update(field.name for field in dataclasses.fields(cls))

    members = {}
    for name in sorted(names):
        if name in SPECIAL_METHODS:
            members[name] = ATTRIBUTE
        elif name == "__call__" or not name.startswith("_"):
            members[name] = _describe_member(cls, name)
    return members


def _assigned_to_self(cls):
    """The attributes that a class's methods give its instances."""
    names = set()
    for method in vars(cls).values():
        # Generated methods, such as a dataclass's constructor, have no source.
        if inspect.isfunction(method) and method.__code__.co_filename == inspect.getfile(cls):
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method)))):
                is_assignment = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
                if is_assignment and ast.unparse(node.value) == "self":
                    names.add(node.attr)
    return names


def _describe_member(cls, name):
    member = inspect.getattr_static(cls, name, None)
    if isinstance(member, classmethod | staticmethod):
        return _parameter_list(getattr(cls, name))
    if inspect.isfunction(member):
        return _parameter_list(types.MethodType(member, cls))
    return ATTRIBUTE


def _parameter_list(function):
    """The parameters without annotations or private ones. A default that is not a plain value is written `...`."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # A constructor that is inherited from a built-in class.
        return ATTRIBUTE
    parameters = []
    for parameter in signature.parameters.values():
        default = parameter.default
        if default is not parameter.empty and not _is_plain(default):
            default = ...
        if default is parameter.empty or not parameter.name.startswith("_"):
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")


def _is_plain(value):
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return type(value) in (type(None), bool, int, float, str)


class Parameter(NamedTuple):
    name: str
    kind: str
    default: str | None = None


def _parse(parameter_list):
    arguments = ast.parse(f"def function{parameter_list}: pass").body[0].args
    positional = [(each.arg, "positional") for each in arguments.posonlyargs]
    positional += [(each.arg, "either") for each in arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + list(map(ast.unparse, arguments.defaults))
    parameters = [Parameter(name, kind, default) for (name, kind), default in zip(positional, defaults, strict=True)]
    for each, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        parameters.append(Parameter(each.arg, "keyword", default and ast.unparse(default)))
    if arguments.vararg:
        parameters.append(Parameter("*", "variable"))
    if arguments.kwarg:
        parameters.append(Parameter("**", "variable"))
    return parameters


def accepts_the_same_calls(old, new):
    """Whether every call that fitted the old parameter list fits the new one, and means the same."""
    old, new = _parse(old), _parse(new)
    old_order = [each.name for each in old if each.kind in ("positional", "either")]
    new_order = [each.name for each in new if each.kind in ("positional", "either")]
    if new_order[: len(old_order)] != old_order:
        return False
    if Parameter("*", "variable") in old and new_order != old_order:
        return False

    added = {each.name: each for each in new}
    for before in old:
        after = added.pop(before.name, None)
        if after is None or after.kind not in (before.kind, "either"):
            return False
        if before.default is not None and after.default != before.default:
            return False
    return all(each.default is not None or each.kind == "variable" for each in added.values())


def breaks(recorded, current):
    """A line for each thing that the recorded description has and the current one does not."""
    found = []
    for path, members in recorded.items():
        if path not in current:
            found.append(f"{path} is gone")
            continue
        for name, old in members.items():
            new = current[path].get(name)
            if new is None:
                found.append(f"{path}: {name} is gone")
            elif old != ATTRIBUTE and (new == ATTRIBUTE or not accepts_the_same_calls(old, new)):
                found.append(f"{path}: {name} was {old}, and is {new}")
            elif old == ATTRIBUTE and new != ATTRIBUTE and name != "()":
                found.append(f"{path}: {name} was an attribute, and is a method")
    return found
