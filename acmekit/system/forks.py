"""Guards what a forked process inherits and cannot use, since a fork copies memory but no threads."""

import os

from acmekit.errors import UsageError


def forked_error(what: str) -> UsageError:
    """The error for `what` being used after a fork."""
    return UsageError(
        f"{what} cannot be used in a forked process.\n"
        'Start the process with spawn, as in multiprocessing.get_context("spawn").'
    )


class ForkGuard:
    """Remembers the process in which something, named by `what`, was made."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._pid = os.getpid()

    def is_forked(self) -> bool:
        """Whether this is another process than that."""
        return os.getpid() != self._pid

    def check(self) -> None:
        """Raises `UsageError` in a forked process."""
        if self.is_forked():
            raise forked_error(self._what)
