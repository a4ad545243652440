"""A setting of JAX that acmekit changes for a whole process. Only entry points call this."""

import os

import jax


def dispatch_synchronously() -> None:
    """Has JAX compute in the calling thread, unless the user has chosen otherwise.

    Every call's result is needed at once, and handing a policy call to another thread costs half as much again.
    JAX reads this when it first computes something, so a process that already has is left as it is.
    """
    if "JAX_CPU_ENABLE_ASYNC_DISPATCH" not in os.environ:
        jax.config.update("jax_cpu_enable_async_dispatch", False)
