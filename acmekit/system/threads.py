"""Threads that belong to the run that starts them."""

import contextvars
import threading
from collections.abc import Callable


def start_thread(name: str, target: Callable[..., object], *arguments: object) -> threading.Thread:
    """Starts a thread that cannot keep the process alive.

    It has its caller's context variables, so its notices go to the same run's log.
    """
    context = contextvars.copy_context()
    thread = threading.Thread(target=context.run, args=(target, *arguments), name=f"acmekit-{name}", daemon=True)
    thread.start()
    return thread
