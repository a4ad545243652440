"""How much of a GPU a process takes. JAX reads these choices when it first computes something."""

import os

_MEMORY_VARIABLES = {
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "XLA_CLIENT_MEM_FRACTION",
}


def share_the_gpu() -> None:
    """Has JAX take GPU memory as it needs it, and not three quarters at once, unless the user has chosen."""
    if not _MEMORY_VARIABLES & os.environ.keys():
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def stay_off_the_gpu() -> None:
    """Has JAX compute on the CPU, unless the user has chosen, so that a run that has the GPU is not disturbed."""
    import jax  # Not at the top: `acmekit doctor` must start without it.

    if not (os.environ.get("JAX_PLATFORMS") or os.environ.get("JAX_PLATFORM_NAME")):
        jax.config.update("jax_platforms", "cpu")
