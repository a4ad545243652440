"""Less time in XLA's compiler, which takes a good share of a short run."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from acmekit.trees import Nest

__all__: list[str] = []

Result = TypeVar("Result")

_UNOPTIMISED: dict[str, Any] = {"xla_backend_optimization_level": 0}


def is_jit_off() -> bool:
    """Whether `jax.disable_jit` or JAX_DISABLE_JIT is in force."""
    return bool(jax.config.jax_disable_jit)  # type: ignore[attr-defined]


def compiled_for_few_calls(function: Callable[..., Result], *example: Nest) -> Callable[..., Result]:
    """The function, compiled without XLA's optimisations. For a network's initialiser that takes half the time.

    Args:
        function: A function that `jax.jit` can trace.
        example: Arguments with the shapes and dtypes of the later calls. If they are being traced, as inside another
            `jax.jit`, or if jit is off, the function is returned as it is.
    """
    if is_jit_off() or any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(example)):
        return function
    return jax.jit(function).lower(*example).compile(_UNOPTIMISED)


def call_once(function: Callable[..., Result], *arguments: Nest) -> Result:
    """Calls a JAX function that is needed only once, and spends as little time as possible on compiling it."""
    return compiled_for_few_calls(function, *arguments)(*arguments)


def split_once(key: jax.Array, count: int) -> list[jax.Array]:
    """The keys of `jax.random.split(key, count)`, in about half the time that its first call takes."""
    return call_once(lambda whole: list(jax.random.split(whole, count)), key)
