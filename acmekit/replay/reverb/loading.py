"""Finds out whether Reverb can be used, and imports it and TensorFlow quietly."""

import atexit
import contextlib
import functools
import gc
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from types import ModuleType

from acmekit.errors import UsageError
from acmekit.system.forks import forked_error
from acmekit.system.libraries import installed_version
from acmekit.system.output import cpp_log_silenced, native_output_to

NOT_INSTALLED = "Reverb is not installed; its wheels exist only for Python 3.11 and 3.10 on Linux x86-64"

# Each Reverb wheel links against one TensorFlow. Beside another it fails on a missing symbol, or segfaults.
_TENSORFLOW_FOR_REVERB = {"0.7": "2.8", "0.14": "2.15"}
_EAGER_KERAS_IMPORTS = ["keras.src.optimizers", "keras.api._v2.keras"]  # In TensorFlow 2.15, and in 2.8.
_LOADING = threading.Lock()  # Runs may start in several threads, and loading changes what the whole process shares.


class _GrpcGuard:
    """Knows every client and server. In a process that is forked while one exists, any call to Reverb would hang."""

    def __init__(self) -> None:
        self.users: weakref.WeakSet[object] = weakref.WeakSet()
        self.is_forked = False
        os.register_at_fork(after_in_child=self._note_fork)

    def _note_fork(self) -> None:
        self.is_forked = self.is_forked or bool(self.users)

    def check(self) -> None:
        """Raises `UsageError` in such a process."""
        if self.is_forked:
            raise forked_error("Reverb, which the parent process has started,")


GRPC_GUARD = _GrpcGuard()


@functools.cache
def has_reverb() -> bool:
    """Whether Reverb is installed. This does not import it."""
    return installed_version("dm-reverb") is not None


def check_versions() -> None:
    """Refuses a missing Reverb, one that acmekit does not know, and one beside the wrong TensorFlow."""
    way_out = "Install acmekit in a fresh Python 3.11 or 3.10 environment on Linux x86-64; `acmekit doctor` checks it."
    reverb = installed_version("dm-reverb")
    if reverb is None:
        raise UsageError(f"this needs a replay server, but {NOT_INSTALLED}.\n{way_out}")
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
def load_reverb() -> ModuleType:
    """Imports Reverb, with TensorFlow kept off the GPU and both kept off the terminal."""
    check_versions()
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1") == "1":  # JAX sets "1" when it is imported.
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    # gRPC would send even a connection to localhost through http_proxy, and then retry for ever.
    os.environ.setdefault("grpc_proxy", "")
    try:
        with _LOADING, native_output_to(os.devnull), _keras_deferred(), _gc_paused():
            import reverb
            import tensorflow as tf

            with contextlib.suppress(RuntimeError):  # The user's own code has already set TensorFlow up.
                tf.config.set_visible_devices([], "GPU")
    except Exception as error:
        raise UsageError(f"Reverb does not load: {error}\nRun `acmekit doctor` to find the cause.") from error
    return reverb


@contextlib.contextmanager
def _keras_deferred() -> Iterator[None]:
    """A block in which TensorFlow does not load Keras, a quarter of its start. `tf.keras` loads on first use."""
    # TensorFlow carries on if this import fails, and Python fails it at once if the module is None.
    hidden = [] if "keras" in sys.modules else _EAGER_KERAS_IMPORTS
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


@contextlib.contextmanager
def _gc_paused() -> Iterator[None]:
    """A block without garbage collection, which would take a quarter of TensorFlow's start and find little."""
    was_enabled = gc.isenabled()
    # A process that has frozen its other libraries, as acmekit's command does, spares later collections these too.
    freezes = gc.get_freeze_count() > 0
    if freezes:
        gc.collect()  # Or garbage, such as a closed environment, would be frozen with them.
    gc.disable()
    try:
        yield
    finally:
        if freezes:
            gc.freeze()
        if freezes and "ale_py" in sys.modules:
            # A game may have been frozen too, and ALE complains of one that is never freed. This slows the exit.
            atexit.register(gc.unfreeze)
        if was_enabled:
            gc.enable()


def quiet_reverb() -> contextlib.AbstractContextManager[None]:
    """A block in which Reverb logs nothing."""
    load_reverb()
    return cpp_log_silenced()


def load_tensorflow() -> ModuleType:
    """Imports TensorFlow, as `load_reverb` sets it up."""
    load_reverb()
    import tensorflow

    return tensorflow
