"""What the clients of both engines share: the checks on items and priorities, and the counts of what was written."""

import abc
import collections
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import numpy.typing as npt
import tree

from acmekit.errors import RunError, UsageError, suggest
from acmekit.replay import signatures
from acmekit.replay.protocols import ReplayClient
from acmekit.replay.spec import Selector, TableInfo, side_tables
from acmekit.trees import Nest, named_leaves

_FIRST_PRIORITY = 1.0
_USUAL_PRIORITIES_END = 1e9
_LARGEST_WEIGHT = 1e298  # Ten billion such still have a finite sum.


class _Layout(NamedTuple):
    """How the last batch that was checked against a table maps onto its signature."""

    batch: object
    """The structure, shapes and dtypes of that batch."""
    order: list[int]
    """Reverb's order of the leaves, as indices into JAX's, which is the faster to find."""
    narrower: list[tuple[int, str, np.dtype]]
    """The place, name and dtype of each field that cannot hold every value of the dtype that is written."""


class BaseClient(abc.ABC):
    """The part of `ReplayClient` that does not depend on the engine."""

    is_local = False
    num_environments = 1

    def __init__(self) -> None:
        self.blocking = True
        self.awaits_signatures = False
        self.on_wait: Callable[[], None] = lambda: None
        """Called many times a second while a call waits. It may raise to give up."""
        self.written: dict[str, int] = collections.defaultdict(int)
        self.max_priorities: dict[str, float] = {}
        self._signatures: dict[str, Nest] = {}
        self._layouts: dict[str, _Layout] = {}
        self._exponents: dict[str, list[float]] = {}

    @abc.abstractmethod
    def tables(self) -> dict[str, TableInfo]:
        """Each table's settings and counts, by name."""

    @abc.abstractmethod
    def signature(self, table: str) -> Nest:
        """The table's signature; without one, that of the first item written here; until then, None."""

    @abc.abstractmethod
    def _make_signature(self, spec: Nest) -> Nest:
        """The signature that a table without one takes from its first item."""

    @abc.abstractmethod
    def _write(self, table: str, leaves: list[np.ndarray], priorities: np.ndarray) -> None:
        """Stores a batch that has passed its checks. The leaves are in the signature's order."""

    def add_batch(self, table: str, items: Nest, priorities: npt.ArrayLike | None = None) -> None:
        """Inserts one item for each row of `items`. Without `priorities`, each gets the table's highest so far."""
        leaves, structure = _flatten(items)
        count = _count_rows(leaves, structure)
        if not count:
            return
        if priorities is None:
            priorities = np.full(count, self.max_priorities.get(table, _FIRST_PRIORITY))
        else:
            priorities = self.checked_priorities(table, priorities, count)
        layout = self._layout(table, leaves, structure)
        leaves = [leaves[index] for index in layout.order]
        for place, name, dtype in layout.narrower:
            leaves[place] = signatures.narrowed(name, leaves[place], dtype)
        self._write(table, leaves, priorities)
        self.written[table] += count

    def _layout(self, table: str, leaves: list[np.ndarray], structure: jax.tree_util.PyTreeDef) -> _Layout:
        """Checks a batch against the signature, unless it is laid out as the one before."""
        batch = structure, [(leaf.shape[1:], leaf.dtype) for leaf in leaves]
        layout = self._layouts.get(table)
        if layout is None or layout.batch != batch:
            self.expect_items(table, structure.unflatten([leaf[0, ...] for leaf in leaves]))
            order = tree.flatten(structure.unflatten(range(len(leaves))))
            narrower = []
            for place, (name, (_, dtype)) in enumerate(signatures.columns(self._signatures[table]).items()):
                if not np.can_cast(leaves[order[place]].dtype, dtype):
                    narrower.append((place, name, dtype))
            layout = self._layouts[table] = _Layout(batch, order, narrower)
        return layout

    def expect_items(self, table: str, spec: Nest) -> None:
        """Refuses items of this spec unless they fit the table, naming the field."""
        if self.signature(table) is None:
            self._declare(table, signatures.with_own_types(self._make_signature(spec)))
        declared = signatures.columns(self._signatures[table])
        signatures.require_storable(declared)
        signatures.check_item(table, declared, signatures.columns(spec))

    def _declare(self, table: str, signature: Nest) -> None:
        self._signatures[table] = signature
        for side in side_tables(table, self.tables()):
            if self.signature(side) is None:
                self._declare(side, signature)

    def _note_priorities(
        self, table: str, keys: npt.ArrayLike, priorities: npt.ArrayLike
    ) -> tuple[np.ndarray, np.ndarray]:
        """Checks a priority update, remembers its highest value, and returns the keys and priorities as vectors."""
        keys = np.asarray(keys, np.uint64).reshape(-1)
        priorities = self.checked_priorities(table, priorities, len(keys))
        # Items that were never sampled still hold the first priority, and a new item must not rank below them.
        highest = float(priorities.max(initial=_FIRST_PRIORITY))
        self.max_priorities[table] = max(highest, self.max_priorities.get(table, highest))
        return keys, priorities

    def checked_priorities(self, table: str, priorities: npt.ArrayLike, count: int) -> np.ndarray:
        """`count` priorities as float64, refused unless the table can take them. A single one is repeated."""
        values = np.asarray(priorities, np.float64)
        if not ((values >= 0) & (values < _USUAL_PRIORITIES_END)).all():
            self._check_unusual_priorities(table, values)
        if values.shape == (count,):
            return values
        if values.size != 1:
            raise UsageError(f"table {table!r} was given priorities of shape {values.shape} for {count:,} items.")
        return np.full(count, values.item())

    def _check_unusual_priorities(self, table: str, values: np.ndarray) -> None:
        # NaN ends Reverb's table thread, and every later call hangs. So does a negative priority that a Prioritized
        # selector is given, and infinity spoils its sums.
        exponents = self._exponents_of(table)
        is_good, demand = np.isfinite(values), "finite"
        if exponents:
            is_good, demand = is_good & (values >= 0), "finite and not negative"
        if exponents and is_good.all():
            with np.errstate(over="ignore"):
                is_good = values ** max(exponents) <= _LARGEST_WEIGHT
            demand = f"at most {_LARGEST_WEIGHT:g} when raised to the table's exponent ({max(exponents):g})"
        if not is_good.all():
            raise RunError(f"a priority for table {table!r} is {values[~is_good].flat[0]}; it must be {demand}.")

    def _exponents_of(self, table: str) -> list[float]:
        """Those of the Prioritized samplers and removers of a table and its side tables."""
        if table not in self._exponents:
            infos = self.tables()
            if table not in infos:
                raise unknown_table(table, infos)
            family = [infos[name] for name in (table, *side_tables(table, infos))]
            selectors = [Selector.parse(text) for info in family for text in (info.sampler, info.remover)]
            self._exponents[table] = [each.exponent for each in selectors if each.exponent is not None]
        return self._exponents[table]

    def push(self, seconds: float = 0.0) -> bool:
        """Sends the items that wait for their chunk to fill. True if all have arrived within `seconds`."""
        return True

    def flush(self) -> None:
        """Waits until the tables have every priority and, unless `blocking` is off, every item so far."""


class ClientView:
    """A client that passes on to another whatever it does not define itself."""

    def __init__(self, client: ReplayClient) -> None:
        self.client = client

    def __getattr__(self, name: str) -> Any:
        return getattr(self.client, name)


def _flatten(items: Nest) -> tuple[list[np.ndarray], jax.tree_util.PyTreeDef]:
    leaves, structure = jax.tree_util.tree_flatten(items)
    # JAX takes a mapping of a type that it does not know for a leaf.
    if any(not isinstance(leaf, np.ndarray) and tree.is_nested(leaf) for leaf in leaves):
        plain = tree.traverse(lambda node: dict(node) if isinstance(node, Mapping) else None, items, top_down=False)
        leaves, structure = jax.tree_util.tree_flatten(plain)
    return list(map(np.asarray, leaves)), structure


def _count_rows(leaves: list[np.ndarray], structure: jax.tree_util.PyTreeDef) -> int:
    first_axes = {leaf.shape[:1] for leaf in leaves}
    if len(first_axes) != 1 or first_axes == {()}:
        shapes = {name: leaf.shape for name, leaf in named_leaves(structure.unflatten(leaves)).items()}
        raise UsageError(f"every field of a batch needs one row for each item, but their shapes are {shapes}.")
    return len(leaves[0])


def unknown_table(table: str, names: Collection[str]) -> UsageError:
    """The error for a table that is not among `names`."""
    hint = suggest(table, names, f"The tables are: {', '.join(names)}.")
    return UsageError(f"there is no replay table named {table!r}. {hint}")
