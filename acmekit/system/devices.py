"""What the CPU can do, and how JAX uses this process's devices.

JAX reads these settings when it first computes something, so entry points make them before anything else. JAX is
imported inside the functions, as `acmekit --help` and `acmekit doctor` must start without it.
"""

import os
from pathlib import Path

_MEMORY_VARIABLES = {
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "XLA_CLIENT_MEM_FRACTION",
}
_BFLOAT16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}


def cpu_flags() -> set[str]:
    """The words of Linux's description of the CPU, among them its instruction sets. On other systems, none."""
    description = Path("/proc/cpuinfo")
    return set(description.read_text().split()) if description.exists() else set()


def cpu_lacks_bfloat16() -> bool:
    """Whether the CPU is known to have no instructions that multiply bfloat16 numbers."""
    flags = cpu_flags()
    return bool(flags) and flags.isdisjoint(_BFLOAT16_FLAGS)


def share_the_gpu() -> None:
    """Has JAX take GPU memory as it needs it, and not three quarters at once, unless the user has chosen."""
    if not _MEMORY_VARIABLES & os.environ.keys():
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def stay_off_the_gpu() -> None:
    """Has JAX compute on the CPU, unless the user has chosen, so that a run that has the GPU is not disturbed."""
    import jax

    if not (os.environ.get("JAX_PLATFORMS") or os.environ.get("JAX_PLATFORM_NAME")):
        jax.config.update("jax_platforms", "cpu")


def dispatch_synchronously() -> None:
    """Has JAX compute in the calling thread, unless the user has chosen otherwise.

    Every call's result is needed at once, and handing a policy call to another thread costs half as much again.
    """
    import jax

    if "JAX_CPU_ENABLE_ASYNC_DISPATCH" not in os.environ:
        jax.config.update("jax_cpu_enable_async_dispatch", False)
