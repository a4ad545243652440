"""Standard output and error whose reader may leave, as when a terminal is closed or `head` has its lines."""

import contextlib
import faulthandler
import io
import os
import select
import sys
from typing import Any, TextIO


def open_missing() -> None:
    """Opens the null device for each standard stream that the process was started without, as by `>&-`.

    Otherwise the next file to be opened would take its number, and get what libraries print.
    """
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        try:
            os.fstat(descriptor)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)  # It gets the lowest free number.
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r", closefd=False))


def report_crashes() -> None:
    """Has a crash outside Python, such as a segmentation fault, print the Python lines that led to it."""
    # On a copy of the descriptor, because a run points the original at its log.
    faulthandler.enable(os.dup(2), all_threads=False)


def outlive_readers() -> None:
    """From now on, what cannot be written to `sys.stdout` or `sys.stderr` is dropped, and raises nothing."""
    sys.stdout = _forgiving(sys.stdout, 1)
    sys.stderr = _forgiving(sys.stderr, os.dup(2))


def _forgiving(stream: TextIO, descriptor: int) -> TextIO:
    file = io.BufferedWriter(_ForgivingFile(descriptor, "w", closefd=False))
    return io.TextIOWrapper(file, stream.encoding, "backslashreplace", line_buffering=True)


class _ForgivingFile(io.FileIO):
    def write(self, data: Any) -> int:
        """Writes what it can, and reports what it cannot as written."""
        with contextlib.suppress(OSError):
            if (count := super().write(data)) is not None:
                return count
        return len(data)


def stdout_has_no_reader() -> bool:
    """Whether standard output is a pipe or a socket whose other end has been closed."""
    poller = select.poll()
    poller.register(1, 0)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(0))


def discard_stdout() -> None:
    """Points standard output at the null device, so that Python's last flush does not complain."""
    with open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), 1)
