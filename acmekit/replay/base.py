"""What a builder may ask of its replay client, on either engine."""

import abc
import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
import tree

from acmekit.errors import RunError, UsageError, suggest
from acmekit.replay import signatures
from acmekit.replay.backend import load_reverb
from acmekit.replay.protocols import ReplayClient
from acmekit.replay.samples import ReplaySample
from acmekit.replay.tables import TableInfo, side_tables
from acmekit.trees import Nest, named_leaves


class BaseClient(abc.ABC):
    is_local = False
    """Whether the tables are this object's own, so that no call can block."""

    def __init__(self) -> None:
        self.blocking = True
        """Whether a write waits for the rate limiter. A loop that also runs the learner turns this off."""
        self.on_wait: Callable[[], None] = lambda: None
        """Called many times a second while a call waits. It may raise to give up."""
        self.written: dict[str, int] = collections.defaultdict(int)
        """Items handed to `add_batch`, by table, whether or not the limiter has let them in yet."""
        self.max_priorities: dict[str, float] = {}
        """The highest priority that each table was given. New items get it by default."""
        self.datasets: list[Any] = []
        self._signatures: dict[str, Nest] = {}
        self._layouts: dict[str, Any] = {}
        self._orders: dict[str, list[int]] = {}
        """Reverb's order of the leaves, as indices into JAX's, which is the faster to find."""

    @abc.abstractmethod
    def tables(self) -> dict[str, TableInfo]:
        """Each table's settings and counts."""

    @abc.abstractmethod
    def signature(self, table: str) -> Nest:
        """The table's signature; without one, that of the first item written here; until then, None."""

    @abc.abstractmethod
    def dataset(self, table: str, batch_size: int) -> Any:
        """Endless `ReplaySample`s of `batch_size` items each, in NumPy, with the methods of a `Prefetcher`."""

    @abc.abstractmethod
    def prefetch(self, source: Iterable[Any]) -> Any:
        """Gives any iterable over this client's datasets the methods of a `Prefetcher`."""

    @abc.abstractmethod
    def draw(self, table: str, count: int) -> list[ReplaySample]:
        """Up to `count` items, in parts, without waiting for the limiter and without reading ahead."""

    @abc.abstractmethod
    def update_priorities(self, table: str, keys: np.ndarray, priorities: Any) -> None:
        """Gives sampled items new priorities. Items that have left the table are skipped."""

    @abc.abstractmethod
    def _write(self, table: str, leaves: list[np.ndarray], priorities: np.ndarray) -> None: ...

    def add_batch(self, table: str, items: Nest, priorities: Any = None) -> None:
        """Inserts one item for each row of `items`."""
        unordered, structure = jax.tree_util.tree_flatten(items)
        if any(not isinstance(leaf, np.ndarray) and tree.is_nested(leaf) for leaf in unordered):  # Unknown to JAX.
            plain = tree.traverse(lambda node: dict(node) if isinstance(node, Mapping) else None, items, top_down=False)
            unordered, structure = jax.tree_util.tree_flatten(plain)
        unordered = list(map(np.asarray, unordered))
        layout = structure, [(leaf.shape[1:], leaf.dtype) for leaf in unordered]
        if len(counts := {leaf.shape[:1] for leaf in unordered}) != 1 or counts == {()}:
            shapes = {name: leaf.shape for name, leaf in named_leaves(structure.unflatten(unordered)).items()}
            raise UsageError(f"every field of a batch needs one row for each item, but their shapes are {shapes}.")
        if not (count := len(unordered[0])):
            return
        if priorities is None:
            priorities = np.full(count, self.max_priorities.get(table, 1.0))
        else:
            priorities = checked_priorities(table, priorities, count)
        if layout != self._layouts.get(table):
            self.expect_items(table, structure.unflatten([leaf[0, ...] for leaf in unordered]))
            self._layouts[table] = layout
            self._orders[table] = tree.flatten(structure.unflatten(range(len(unordered))))
        leaves = [unordered[index] for index in self._orders[table]]
        self._write(table, leaves, priorities)
        self.written[table] += count

    def expect_items(self, table: str, spec: Nest) -> None:
        """Refuses items of this spec unless they fit the table, naming the field."""
        if self.signature(table) is None:
            self._declare(table, signatures.signature(spec))
        signatures.check_item(table, signatures.columns(self._signatures[table]), signatures.columns(spec))

    def _declare(self, table: str, signature: Nest) -> None:
        self._signatures[table] = signature
        for side in side_tables(table, self.tables()):
            if self.signature(side) is None:
                self._declare(side, signature)

    def _noted(self, table: str, keys: Any, priorities: Any) -> tuple[np.ndarray, np.ndarray]:
        keys = np.asarray(keys, np.uint64).reshape(-1)
        priorities = checked_priorities(table, priorities, len(keys))
        self.max_priorities[table] = max(self.max_priorities.get(table, 0.0), float(priorities.max(initial=0))) or 1.0
        return keys, priorities

    def _unknown(self, table: str, names: Iterable[str]) -> UsageError:
        hint = suggest(table, names, f"The tables are: {', '.join(names)}.")
        return UsageError(f"there is no replay table named {table!r}. {hint}")

    def push(self, seconds: float = 0.0) -> bool:
        """Sends the items that are waiting for their chunk to fill. True if, within `seconds`, all have arrived."""
        return True

    def flush(self) -> None:
        """Waits until the tables have every priority and, unless `blocking` is off, every item so far."""


def as_client(client: Any) -> ReplayClient:
    """An acmekit client for the same server as a plain `reverb.Client`."""
    return client if hasattr(client, "add_batch") else connect(client.server_address)


def connect(address: str, timeout: float = 30) -> Any:
    load_reverb()
    from acmekit.replay.client import Client

    return Client(address, timeout)


def checked_priorities(table: str, priorities: Any, count: int | None = None) -> np.ndarray:
    # A NaN or negative priority ends Reverb's table thread, and every later call hangs. Infinity spoils its sums.
    values = np.asarray(priorities, np.float64)
    good = (values >= 0) & (values < np.inf)
    if not good.all():
        raise RunError(
            f"a priority for table {table!r} is {values[~good].flat[0]}; it must be finite and not negative."
        )
    if count is None or values.shape == (count,):
        return values
    if values.size != 1:
        raise UsageError(f"table {table!r} was given priorities of shape {values.shape} for {count:,} items.")
    return np.full(count, values.item())
