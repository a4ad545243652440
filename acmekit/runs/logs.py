"""A run's log."""

import contextlib

from acmekit.runs.directory import RunDirectory
from acmekit.system.logs import WARNING_PREFIX, logging_to, logging_to_file, notices_of_one_run  # noqa: F401


def logging_to_run(directory: RunDirectory) -> contextlib.AbstractContextManager[None]:
    """A block in which notices go to the run's logs/run.log."""
    return logging_to_file(directory.log("run"))
