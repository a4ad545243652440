"""Makes the Python 3.10 stack importable on Pythons that keep libpython off the loader path."""

import contextlib
import ctypes
import sys
import sysconfig
from pathlib import Path


def preload_libpython() -> None:
    """Reverb 0.7 and Launchpad link libpython, and on Python 3.10 `import acme` imports Launchpad."""
    if sys.version_info >= (3, 11):
        return
    # The name is spelled out because conda's INSTSONAME names a static library.
    for folder in (sysconfig.get_config_var("LIBDIR") or "", Path(sys.base_prefix) / "lib"):
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(Path(folder) / "libpython3.10.so.1.0"))
            return
