"""Moves a process's standard output and error, including what C++ libraries write there."""

import contextlib
import ctypes
import logging
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

_redirected = threading.Lock()

# libstdc++'s names for `std::clog` and `std::ios::clear`. A stream's state follows its one pointer, to its vtable.
_CLOG = "_ZSt4clog"
_SET_STREAM_STATE = "_ZNSt9basic_iosIcSt11char_traitsIcEE5clearESt12_Ios_Iostate"
_GOOD_BIT = 0
_BAD_BIT = 1
_silencers: list[object] = []


@contextlib.contextmanager
def native_output_to(path: str | Path) -> Iterator[None]:
    """Appends what C++ writes to standard error to a file, while Python's `sys.stderr` stays where it was.

    Reverb has no log level, so this moves the file descriptor. Within another such block it does nothing.
    """
    with contextlib.ExitStack() as stack:
        if _redirected.acquire(blocking=False):
            stack.callback(_redirected.release)
            original: TextIO = sys.stderr
            original.flush()
            terminal = stack.enter_context(open(os.dup(2), "w", buffering=1, errors="backslashreplace"))
            if sys.stderr is sys.__stderr__:
                _replace_stderr(original, terminal)
                stack.callback(_replace_stderr, terminal, original)
            with open(path, "ab") as target:
                os.dup2(target.fileno(), 2)
            stack.callback(os.dup2, terminal.fileno(), 2)
        yield


def _replace_stderr(old: TextIO, new: TextIO) -> None:
    sys.stderr = new
    for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
        for handler in getattr(logger, "handlers", ()):
            if isinstance(handler, logging.StreamHandler) and vars(handler).get("stream") is old:
                handler.setStream(new)


@contextlib.contextmanager
def cpp_log_silenced() -> Iterator[None]:
    """Drops what is written to C++'s `std::clog`, as Reverb's log lines are, until the last such block has ended.

    Unlike `native_output_to`, it leaves standard error alone, so it can stay on while the user's own code runs.
    """
    _silencers.append(None)
    _set_clog_state(_BAD_BIT)
    try:
        yield
    finally:
        _silencers.pop()
        if not _silencers:
            _set_clog_state(_GOOD_BIT)


def _set_clog_state(state: int) -> None:
    library = ctypes.CDLL("libstdc++.so.6")
    address = ctypes.addressof(ctypes.c_char.in_dll(library, _CLOG)) + ctypes.sizeof(ctypes.c_void_p)
    library[_SET_STREAM_STATE](ctypes.c_void_p(address), state)


def send_all_output_to(path: Path) -> None:
    """Appends both standard output and standard error to a file, for the rest of the process's life."""
    with open(path, "ab") as log:
        sys.stdout.flush()
        sys.stderr.flush()
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    if hasattr(sys.stdout, "reconfigure"):  # Ray puts a wrapper of its own there.
        sys.stdout.reconfigure(line_buffering=True)
