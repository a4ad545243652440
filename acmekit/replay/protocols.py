"""What a builder and the training code may ask of replay, whichever engine runs it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol, TypeVar

import numpy as np
import numpy.typing as npt

from acmekit.replay.samples import ReplaySample
from acmekit.replay.spec import TableInfo
from acmekit.trees import Nest

Element = TypeVar("Element")
Element_co = TypeVar("Element_co", covariant=True)


class Dataset(Protocol[Element_co]):
    """An endless iterator that can be asked whether its next element has arrived."""

    def __iter__(self) -> Iterator[Element_co]: ...

    def __next__(self) -> Element_co: ...

    def ready(self, timeout: float = 0.0) -> bool:
        """Whether `next` would return or raise at once, after waiting up to `timeout` seconds for that."""

    def peek(self) -> Element_co:
        """The next element, left in place."""

    def retrieved_elements(self) -> int:
        """How many elements have been taken."""

    def close(self) -> None:
        """Stops reading. Later calls of `next` raise."""


class ReplayClient(Protocol):
    """A connection to a set of replay tables. Builders need only the first three methods."""

    def add_batch(self, table: str, items: Nest, priorities: npt.ArrayLike | None = None) -> None:
        """Inserts one item for each row of `items`. Without `priorities`, each gets the table's highest so far."""

    def dataset(self, table: str, batch_size: int) -> Dataset[ReplaySample]:
        """Endless samples of `batch_size` items each, as NumPy arrays."""

    def update_priorities(self, table: str, keys: np.ndarray, priorities: npt.ArrayLike) -> None:
        """Gives sampled items new priorities. Items that have left the table are skipped."""

    blocking: bool
    """Whether a write waits for the rate limiter. A loop that also runs the learner turns this off."""
    awaits_signatures: bool
    """Whether a dataset on a table with no signature waits for this client's first item, to take its structure."""
    written: dict[str, int]
    """The items handed to `add_batch`, by table, whether or not the limiter has let them in yet."""
    max_priorities: dict[str, float]
    """The highest priority that each table was given."""
    num_environments: int
    """In an on-policy agent's `make_dataset_iterator`, the environments of all the run's actors. Elsewhere 1."""

    @property
    def is_local(self) -> bool:
        """Whether the tables are the client's own, so that no call can block."""

    @property
    def server_address(self) -> str:
        """Where Reverb listens. On the memory engine this raises `UsageError`."""

    @property
    def datasets(self) -> Sequence[Dataset[ReplaySample]]:
        """The datasets that this client has opened, oldest first. Those that have ended are dropped in time."""

    def tables(self) -> dict[str, TableInfo]:
        """Each table's settings and counts, by name."""

    def signature(self, table: str) -> Nest:
        """The table's signature; without one, that of the first item written here; until then, None."""

    def bytes_held(self, table: str) -> int:
        """The size of a table's items. The memory engine measures it; on Reverb it is an estimate."""

    def explain(self, table: str) -> str:
        """Where a table is, what it holds and what its limiter allows, for a message about a wait."""

    def expect_items(self, table: str, spec: Nest) -> None:
        """Refuses items of this spec unless they fit the table, naming the field."""

    def checked_priorities(self, table: str, priorities: npt.ArrayLike, count: int) -> np.ndarray:
        """`count` priorities as float64, refused unless the table can take them. A single one is repeated."""

    def prefetch(self, source: Iterable[Element]) -> Dataset[Element]:
        """Turns any iterable over this client's datasets into a `Dataset`."""

    def draw(self, table: str, count: int) -> list[ReplaySample]:
        """Up to `count` items, in parts, without waiting for the limiter and without reading ahead."""

    def discard(self, table: str, count: int) -> None:
        """Draws items that nobody will read, so that a rate-limited table takes inserts again."""

    def push(self, seconds: float = 0.0) -> bool:
        """Sends the items that wait for their chunk to fill. True if all have arrived within `seconds`."""

    def flush(self) -> None:
        """Waits until the tables have every priority and, unless `blocking` is off, every item so far."""

    def reset(self, table: str) -> None:
        """Empties a table and restarts its limiter."""

    def snapshot(self) -> object:
        """Saves the tables in the place that the engine was opened with."""

    def close(self) -> None:
        """Ends the client's datasets and writers."""
