"""Imports Reverb and TensorFlow quietly, and keeps their native log lines off the terminal."""

import contextlib
import functools
import importlib
import logging
import os
import sys
import threading
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from acmekit.errors import UsageError

# Each Reverb wheel links against one TensorFlow. Beside another it fails on a missing symbol, or segfaults.
_TENSORFLOW_FOR_REVERB = {"0.7": "2.8", "0.14": "2.15"}
_redirected = threading.Lock()


def installed_version(*distributions: str) -> str | None:
    for name in distributions:
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return None


@functools.cache
def has_reverb() -> bool:
    return installed_version("dm-reverb") is not None


def why_no_reverb() -> str:
    return "Reverb is not installed; its wheels exist only for Python 3.11 and 3.10 on Linux x86-64"


def table_module() -> Any:
    """Where `Table`, `selectors` and `rate_limiters` come from."""
    return load_reverb() if has_reverb() else importlib.import_module("acmekit.replay.declarations")


def check_versions() -> None:
    way_out = "Install acmekit in a fresh Python 3.11 or 3.10 environment on Linux x86-64; `acmekit doctor` checks it."
    reverb = installed_version("dm-reverb")
    if reverb is None:
        raise UsageError(f"this needs a replay server, but {why_no_reverb()}.\n{way_out}")
    wanted = _TENSORFLOW_FOR_REVERB.get(".".join(reverb.split(".")[:2]))
    if wanted is None:
        raise UsageError(f"acmekit works with dm-reverb 0.14 and 0.7, but {reverb} is installed.\n{way_out}")
    found = {version for name in ("tensorflow-cpu", "tensorflow") if (version := installed_version(name))}
    if not found or not all(version.startswith(f"{wanted}.") for version in found):
        raise UsageError(
            f"dm-reverb {reverb} loads only beside TensorFlow {wanted}, "
            f"but {' and '.join(sorted(found)) or 'none'} is installed.\n{way_out}"
        )


@functools.cache
def load_reverb() -> Any:
    check_versions()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # gRPC would send even a connection to localhost through http_proxy, and then retry for ever.
    os.environ.setdefault("grpc_proxy", "")
    try:
        with native_output_to(os.devnull):
            import reverb
            import tensorflow as tf

            with contextlib.suppress(RuntimeError):  # The user's own code has already set TensorFlow up.
                tf.config.set_visible_devices([], "GPU")
    except Exception as error:
        raise UsageError(f"Reverb does not load: {error}\nRun `acmekit doctor` to find the cause.") from error
    return reverb


def load_tensorflow() -> Any:
    load_reverb()
    import tensorflow

    return tensorflow


@contextlib.contextmanager
def native_output_to(path: str | Path) -> Iterator[None]:
    """Appends what C++ writes to standard error to a file, while Python's `sys.stderr` stays where it was.

    Reverb has no log level, so this moves the file descriptor. Within another such block it does nothing.
    """
    with contextlib.ExitStack() as stack:
        if _redirected.acquire(blocking=False):
            stack.callback(_redirected.release)
            original: Any = sys.stderr
            original.flush()
            terminal = stack.enter_context(open(os.dup(2), "w", buffering=1, errors="backslashreplace"))
            if original is sys.__stderr__:
                _replace_stderr(original, terminal)
                stack.callback(_replace_stderr, terminal, original)
            with open(path, "ab") as target:
                os.dup2(target.fileno(), 2)
            stack.callback(os.dup2, terminal.fileno(), 2)
        yield


def _replace_stderr(old: Any, new: Any) -> None:
    sys.stderr = new
    for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
        for handler in getattr(logger, "handlers", ()):
            if isinstance(handler, logging.StreamHandler) and vars(handler).get("stream") is old:
                handler.setStream(new)
