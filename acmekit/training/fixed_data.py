"""The tables that a builder fills once, with a data set or demonstrations."""

import logging
from collections.abc import Callable, Sequence

import numpy.typing as npt

from acmekit import replay
from acmekit.errors import UsageError
from acmekit.replay.client import ClientView
from acmekit.settings import spelled
from acmekit.training.bound_builder import BoundBuilder
from acmekit.training.experiment import Experiment
from acmekit.types import Nest

_log = logging.getLogger(__name__)


class _Interruptible(ClientView):
    """A client that calls `heartbeat` before each write, so that a long load shows its status and can be stopped."""

    def __init__(self, client: replay.ReplayClient, heartbeat: Callable[[], None]) -> None:
        super().__init__(client)
        self._heartbeat = heartbeat

    def add_batch(self, table: str, items: Nest, priorities: npt.ArrayLike | None = None) -> None:
        self._heartbeat()
        self.client.add_batch(table, items, priorities)


class FixedData:
    """Has them filled, and sees that they are of use."""

    def __init__(self, client: replay.ReplayClient, table_names: Sequence[str]) -> None:
        self._client = client
        self._table_names = table_names
        self._filled: list[str] = []

    def progress(self) -> list[int]:
        """The items that this process has written to each table."""
        return [self._client.written.get(name, 0) for name in self._table_names]

    def fill(self, agent: BoundBuilder, experiment: Experiment, heartbeat: Callable[[], None]) -> None:
        """Has the builder write its data, and refuses an offline one that has none."""
        before = self.progress()
        was_blocking, self._client.blocking = self._client.blocking, True  # Or all the data could queue up in it.
        try:
            agent.write_fixed_data(replay.as_client(_Interruptible(self._client, heartbeat)))
        finally:
            self._client.blocking = was_blocking
        counts = zip(self._table_names, before, self.progress(), strict=True)
        self._filled = [name for name, old, new in counts if new > old]
        if experiment.is_offline and not self._filled:
            raise UsageError(
                f"{type(experiment.builder).__name__} is offline, but has no data to learn from.\n"
                f"Give it {spelled('dataset')}. `acmekit record` writes one."
            )

    def warn_if_unread(self) -> None:
        """Warns of a filled table from which nothing was drawn. Call it once the learner has stepped."""
        for name in self._filled:
            if not self._client.tables()[name].samples:
                _log.warning(f"nothing has read table {name!r}; have make_dataset_iterator call that of its base")
