"""Nests of arrays: naming their leaves, and writing their structure as JSON."""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import tree

from acmekit.errors import UsageError

__all__ = ["Nest", "named_leaves"]

Nest = Any


def named_leaves(nest: Nest) -> dict[str, Any]:
    """The leaves in JAX's order, by paths such as `observation/position`."""
    return {_path_name(path): leaf for path, leaf in jax.tree_util.tree_flatten_with_path(nest)[0]}


def unflattener(nest: Nest) -> Callable[[list[Any]], Nest]:
    """`tree.unflatten_as(nest, leaves)`, which is Reverb's order, several times faster for repeated use."""
    order, structure = jax.tree.flatten(tree.unflatten_as(nest, range(len(tree.flatten(nest)))))
    return lambda leaves: structure.unflatten([leaves[index] for index in order])


def _path_name(path: tuple[Any, ...]) -> str:
    return "/".join(str(next(getattr(k, a) for a in ("key", "name", "idx") if hasattr(k, a))) for k in path)


def to_json(nest: Nest, write_leaf: Callable[[Any], Any]) -> Any:
    """Describes dictionaries, tuples, lists and named tuples, so that `from_json` needs no pickle."""
    if nest is None:
        return None
    if isinstance(nest, Mapping):
        return {"dict": [[key, to_json(nest[key], write_leaf)] for key in sorted(nest)]}
    if isinstance(nest, tuple | list):
        children = [to_json(child, write_leaf) for child in nest]
        if hasattr(nest, "_fields"):
            return {"tuple": children, "name": type(nest).__name__, "fields": list(nest._fields)}
        return {"list" if isinstance(nest, list) else "tuple": children}
    if not jax.tree_util.all_leaves([nest]):
        raise UsageError(
            f"a {type(nest).__name__} cannot be stored without pickling.\n"
            "Hold the arrays in dictionaries, tuples, lists or named tuples."
        )
    return {"leaf": write_leaf(nest)}


def from_json(node: Any, read_leaf: Callable[[Any], Any]) -> Nest:
    if node is None:
        return None
    if "leaf" in node:
        return read_leaf(node["leaf"])
    if "dict" in node:
        return {key: from_json(child, read_leaf) for key, child in node["dict"]}
    if "list" in node:
        return [from_json(child, read_leaf) for child in node["list"]]
    children = [from_json(child, read_leaf) for child in node["tuple"]]
    return _named_tuple(node["name"], tuple(node["fields"]))(*children) if "fields" in node else tuple(children)


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    # One class per shape: a fresh class on every call would make JAX compile again each time.
    return collections.namedtuple(name, fields)
