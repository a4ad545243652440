"""How XLA compiles each kind of program. Compiling takes a good share of a short run."""

import functools
import os
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from acmekit.trees import Nest

__all__: list[str] = []

Result = TypeVar("Result")

_UNOPTIMISED: dict[str, Any] = {"xla_backend_optimization_level": 0}
# Optimising beyond level 2 only makes compiling slower. XLA would use half of each AVX-512 register, and so take
# twice as long over a tanh.
_FOR_LEARNING: dict[str, Any] = {"xla_backend_optimization_level": 2, "xla_cpu_prefer_vector_width": 512}
_IN_SEQUENCE: dict[str, Any] = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
# On a GPU, XLA would choose kernels by timing them, and add in any order. One seed would then give different runs.
_REPRODUCIBLE: dict[str, Any] = {"xla_gpu_exclude_nondeterministic_ops": True}


def is_jit_off() -> bool:
    """Whether `jax.disable_jit` or JAX_DISABLE_JIT is in force."""
    return bool(jax.config.jax_disable_jit)  # type: ignore[attr-defined]


def options_for_gpu() -> dict[str, Any]:
    """The keywords of `jax.jit` that make a program reproducible on a GPU. Without one, or in JAX 0.4, none."""
    return {} if jax.default_backend() == "cpu" else _if_accepted(**_REPRODUCIBLE)


def options_for_acting() -> dict[str, Any]:
    """The keywords of `jax.jit` for a policy's step.

    Its operations run one after another, as in XLA's pool of threads they would wait behind the learner's. Optimising
    it beyond level 1 nearly doubles the time to compile, and makes it no faster.
    """
    if jax.default_backend() != "cpu":  # The step may still run on the CPU.
        return _if_accepted(**_REPRODUCIBLE, **_IN_SEQUENCE) or options_for_gpu()
    return _if_accepted(xla_backend_optimization_level=1, **_IN_SEQUENCE)


def options_for_learning(cpu_flags: Collection[str]) -> dict[str, Any]:
    """The keywords of `jax.jit` for a learner's step."""
    if jax.default_backend() != "cpu":
        return options_for_gpu()
    if "avx2" in cpu_flags and "avx512f" not in cpu_flags:
        # This leaves convolutions to Eigen, which is faster at them than YNNPACK on such a CPU.
        for_ynnpack = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
        return _if_accepted(**_FOR_LEARNING, xla_cpu_experimental_ynn_fusion_type=for_ynnpack)
    return _if_accepted(**_FOR_LEARNING)


def options_for_loop() -> dict[str, Any] | None:
    """The compiler's options for a whole training loop.

    Its kernels run one after another. XLA would otherwise hand some to another thread, which costs more than they do.
    """
    if jax.default_backend() != "cpu":
        return _left_open(_REPRODUCIBLE)
    return (_if_accepted(**_FOR_LEARNING, **_IN_SEQUENCE) or _if_accepted(**_FOR_LEARNING)).get("compiler_options")


def _left_open(options: dict[str, Any]) -> dict[str, Any]:
    """The options that XLA_FLAGS does not overrule."""
    return {name: value for name, value in options.items() if name not in os.environ.get("XLA_FLAGS", "")}


@functools.cache
def _if_accepted(**options: str | int) -> dict[str, Any]:
    """Options of the compiler as keywords of `jax.jit`, or none if this JAX refuses one."""
    keywords: dict[str, Any] = {"compiler_options": _left_open(options)}
    try:
        jax.jit(lambda: None, **keywords).lower().compile()
    except (TypeError, jax.errors.JaxRuntimeError):
        return {}
    return keywords


@jax.jit
def copied_to_device(pytree: Nest) -> Nest:
    """Copies that XLA allocated, and so may be donated. For many leaves, it takes half the time of `jax.device_put`."""
    return jax.tree.map(jnp.copy, pytree)


def compiled_for_few_calls(function: Callable[..., Result], *example: Nest) -> Callable[..., Result]:
    """The function, compiled without XLA's optimisations. For a network's initialiser that takes half the time.

    Args:
        function: A function that `jax.jit` can trace.
        example: Arguments with the shapes and dtypes of the later calls. If they are being traced, as inside another
            `jax.jit`, or if jit is off, the function is returned as it is.
    """
    if is_jit_off() or any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(example)):
        return function
    return jax.jit(function).lower(*example).compile(_UNOPTIMISED | _left_open(_REPRODUCIBLE))


def call_once(function: Callable[..., Result], *arguments: Nest) -> Result:
    """Calls a JAX function that is needed only once, and spends as little time as possible on compiling it."""
    return compiled_for_few_calls(function, *arguments)(*arguments)


def split_once(key: jax.Array, count: int) -> list[jax.Array]:
    """The keys of `jax.random.split(key, count)`, with as little compiling as possible."""
    if jax.config.jax_threefry_partitionable:  # type: ignore[attr-defined]
        # From JAX 0.5 on these are the same keys, and actors need `fold_in` compiled anyway.
        return [jax.random.fold_in(key, index) for index in range(count)]
    return call_once(lambda whole: list(jax.random.split(whole, count)), key)
