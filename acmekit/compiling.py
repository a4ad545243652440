"""Less time in XLA's compiler, which takes a good share of a short run."""

from collections.abc import Callable
from typing import Any

import jax

__all__: list[str] = []

_UNOPTIMISED: Any = {"xla_backend_optimization_level": 0}


def compiled_for_few_calls(function: Callable[..., Any], *example: Any) -> Callable[..., Any]:
    """Compiles for arguments like these without optimising, which for an initialiser takes half the time."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(example)):
        return function
    return jax.jit(function).lower(*example).compile(_UNOPTIMISED)


def call_once(function: Callable[..., Any], *arguments: Any) -> Any:
    return compiled_for_few_calls(function, *arguments)(*arguments)
