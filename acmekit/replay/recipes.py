"""Common tables, and empty copies of others. A `spec` is a nest of specs, or an example item."""

import dataclasses
import math
from pathlib import Path
from typing import Any

from acmekit.errors import UsageError
from acmekit.replay import tables
from acmekit.replay.declarations import Table
from acmekit.replay.declared_info import DeclaredInfo
from acmekit.replay.limiter import RateLimiter
from acmekit.replay.reverb import checkpoints
from acmekit.replay.reverb.server import connect
from acmekit.replay.spec import Selector, TableSpec
from acmekit.trees import Nest

__all__ = [
    "copy_of",
    "evaluation",
    "from_checkpoint",
    "from_server",
    "max_heap",
    "min_heap",
    "prioritized",
    "queue",
    "uniform",
    "variables",
]


def _signature(spec: Nest) -> Nest:
    return None if spec is None else tables.signature(spec)


def _table(
    name: str, sampler: Selector, max_size: int, spec: Nest, min_size: int = 1, max_times_sampled: int = 0
) -> Table:
    """A table that drops its oldest item when it is full, and whose limiter has no ratio."""
    limiter = RateLimiter(samples_per_insert=1.0, min_size_to_sample=min_size)
    return tables.make_table(
        TableSpec(name, sampler, Selector("Fifo"), max_size, limiter, max_times_sampled, _signature(spec))
    )


def uniform(name: str, max_size: int, spec: Nest = None, min_size: int = 1) -> Table:
    """A table in which every item is equally likely, and the oldest leave first."""
    return _table(name, Selector("Uniform"), max_size, spec, min_size)


def prioritized(name: str, max_size: int, spec: Nest = None, min_size: int = 1, exponent: float = 0.6) -> Table:
    """A table whose items are drawn in proportion to priority^exponent, and whose oldest leave first."""
    if not 0 <= exponent < math.inf:  # Reverb would abort the process.
        raise UsageError(f"the priority exponent must be finite and at least 0, but it is {exponent}.")
    return _table(name, Selector("Prioritized", float(exponent)), max_size, spec, min_size)


def queue(name: str, max_size: int, spec: Nest = None) -> Table:
    """A table whose items are each read once, in order. Writers wait while it is full."""
    return tables.table_module().Table.queue(name, max_size, signature=_signature(spec))


def evaluation(name: str, max_size: int, spec: Nest = None) -> Table:
    """A table whose items are each read once, in order. Writers never wait: when it is full, the oldest item leaves."""
    return _table(name, Selector("Fifo"), max_size, spec, max_times_sampled=1)


def variables(name: str, spec: Nest = None) -> Table:
    """A table that holds only the newest item, which any number of readers can fetch."""
    return _table(name, Selector("Lifo"), 1, spec)


def max_heap(main: Table) -> Table:
    """The side table `<main>/max_heap`, whose sample is the item of `main` with the highest priority.

    acmekit's clients repeat in it each insert into `main` and each priority update there.
    """
    return _side_table(main, "max_heap", Selector("MaxHeap"))


def min_heap(main: Table) -> Table:
    """The side table `<main>/min_heap`: as `max_heap`, with the lowest priority."""
    return _side_table(main, "min_heap", Selector("MinHeap"))


def _side_table(main: Table, suffix: str, sampler: Selector) -> Table:
    spec = tables.spec_of(main)
    if spec.remover.kind != "Fifo" or spec.max_times_sampled:
        raise UsageError(
            f"a side table cannot tell which items leave table {spec.name!r}.\n"
            "Give that table a Fifo remover and no max_times_sampled."
        )
    return _table(f"{spec.name}/{suffix}", sampler, spec.max_size, spec.signature)


def copy_of(table: Table | DeclaredInfo, **changes: Any) -> Table:
    """An empty copy of a table, or of its `info`. `changes` are fields of `TableInfo`, such as `name`."""
    if not tables.is_table_or_info(table):
        raise UsageError(f"a {type(table).__name__} cannot be copied.\nGive a Table or its .info, or use from_server.")
    info, signature = tables.info_of(table)
    return tables.make_table(TableSpec.of(dataclasses.replace(info, **changes), signature))


def from_server(address: str, timeout: float = 30) -> list[Table]:
    """Empty copies of a running server's tables."""
    client = connect(address, timeout)
    specs = [TableSpec.of(info, client.signature(name)) for name, info in sorted(client.tables().items())]
    return [tables.make_table(spec) for spec in specs]


def from_checkpoint(path: str | Path) -> list[Table]:
    """Empty copies of the tables in a Reverb checkpoint. `Server(tables, fallback=path)` then fills them."""
    return [tables.make_table(spec) for spec in checkpoints.table_specs(Path(path))]
