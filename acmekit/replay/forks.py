"""Guards what a forked process inherits and cannot use, since a fork copies memory but no threads."""

import os
import weakref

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


class LibraryGuard:
    """Guards a library whose threads run while any of its users exists. A fork at such a time spoils it for good."""

    def __init__(self, what: str) -> None:
        self._what = what
        self.users: weakref.WeakSet[object] = weakref.WeakSet()
        self.is_forked = False
        os.register_at_fork(after_in_child=self._note_fork)

    def _note_fork(self) -> None:
        self.is_forked = self.is_forked or bool(self.users)

    def check(self) -> None:
        """Raises `UsageError` in a process that was forked while the library was in use."""
        if self.is_forked:
            raise forked_error(self._what)
