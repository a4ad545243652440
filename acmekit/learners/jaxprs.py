"""Edits to a traced function, which reach every operation in it, whoever wrote it and however deeply it is nested.

A jaxpr is JAX's record of a traced function: a list of equations, one for each operation. An equation for a loop, a
branch or a call holds further jaxprs among its parameters.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun

from acmekit.types import Nest

AnyJaxpr = Any
"""A `Jaxpr` or a `ClosedJaxpr`, which also holds the values of its constants."""
Edit = Callable[[ClosedJaxpr], ClosedJaxpr]
Rule = Callable[[JaxprEqn], Callable[..., jax.Array] | None]
"""Given an equation, a function of its operands that takes its place, or None to keep it."""


def edited(function: Callable[..., Nest], edits: Sequence[Edit]) -> Callable[..., Nest]:
    """A function that traces this one and runs the edited jaxpr, whose inputs are the leaves of the arguments."""

    def call(*arguments: Nest) -> Nest:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        for edit in edits:
            jaxpr = edit(jaxpr)
        outputs = jaxpr_as_fun(jaxpr)(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return call


def replaced(rule: Rule, jaxpr: AnyJaxpr) -> AnyJaxpr:
    """The jaxpr with a rule applied at every depth, or the very same object if it applies nowhere.

    Custom derivatives are not edited, so any gradient must have been taken already.
    """
    equations = []
    for equation in jaxpr.eqns:
        if replacement := rule(equation):
            operands = types_of(equation.invars)
            (call,) = jax.make_jaxpr(jax.jit(replacement))(*operands).eqns
            equations.append(equation.replace(primitive=call.primitive, params=call.params))
        else:
            inner: dict[str, object] = {}
            for name, value in equation.params.items():
                if isinstance(value, Jaxpr | ClosedJaxpr):
                    inner[name] = replaced(rule, value)
                elif name == "branches":
                    inner[name] = tuple(replaced(rule, branch) for branch in value)
            equations.append(with_inner(equation, **inner))
    return with_equations(jaxpr, equations)


def types_of(values: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    """The shape and dtype of each of an equation's operands or results, which must be arrays."""
    return [jax.ShapeDtypeStruct(value.aval.shape, value.aval.dtype) for value in values]


def opened(jaxpr: AnyJaxpr) -> Jaxpr:
    """The jaxpr without the values of its constants. In newer versions of JAX the two classes are one."""
    return jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr


def with_equations(jaxpr: AnyJaxpr, equations: list[JaxprEqn]) -> AnyJaxpr:
    """The jaxpr with an edited equation in place of each, or the very same object if none was edited."""
    if all(new is old for new, old in zip(equations, jaxpr.eqns, strict=True)):
        return jaxpr
    if isinstance(jaxpr, Jaxpr):
        return jaxpr.replace(eqns=equations)
    return jaxpr.replace(jaxpr=jaxpr.jaxpr.replace(eqns=equations))


def with_inner(equation: JaxprEqn, **inner: object) -> JaxprEqn:
    """The equation with these jaxprs as parameters, or the very same object if it has them already."""
    if all(value == equation.params[name] for name, value in inner.items()):
        return equation
    return equation.replace(params=equation.params | inner)
