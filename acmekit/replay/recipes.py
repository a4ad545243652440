"""Common tables, and empty copies of others. A `spec` is a pytree of specs, or an example item."""

import contextlib
import dataclasses
import math
from pathlib import Path
from typing import Any

from acmekit.errors import UsageError
from acmekit.replay import tables
from acmekit.replay.declarations import InfoView, Table
from acmekit.replay.reverb import checkpoints
from acmekit.replay.reverb.server import connect
from acmekit.replay.spec import Selector, TableInfo, signatures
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


def _table(
    name: str, sampler: Selector, max_size: int, spec: Nest, min_size: int = 1, max_times_sampled: int = 0
) -> Table:
    """A table that drops its oldest item when it is full, and whose limiter has no ratio."""
    signature = None if spec is None else signatures.build(spec)
    info = TableInfo(
        name, sampler, Selector("Fifo"), max_size, max_times_sampled, min_size=min_size, signature=signature
    )
    return tables.make_table(info)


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
    signature = None if spec is None else tables.signature(spec)
    return tables.table_module().Table.queue(name, max_size, signature=signature)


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
    info = tables.describe(main)
    if info.remover != "Fifo" or info.max_times_sampled:
        raise UsageError(
            f"a side table cannot tell which items leave table {info.name!r}.\n"
            "Give that table a Fifo remover and no max_times_sampled."
        )
    return _table(f"{info.name}/{suffix}", sampler, info.max_size, info.signature)


def copy_of(table: Table | InfoView, **changes: Any) -> Table:
    """An empty copy of a table, or of its `info`. `changes` are fields of `TableInfo`, such as `min_size`."""
    if not hasattr(getattr(table, "info", table), "rate_limiter_info"):
        raise UsageError(f"a {type(table).__name__} cannot be copied.\nGive a Table or its .info, or use from_server.")
    for name in changes.keys() & {"sampler", "remover"}:
        changes[name] = Selector.parse(changes[name])
    if changes.get("signature") is not None:
        changes["signature"] = signatures.build(changes["signature"])
    return tables.make_table(dataclasses.replace(tables.describe(table), **changes))


def from_server(address: str, timeout: float = 30) -> list[Table]:
    """Empty copies of the tables of a running Reverb server."""
    with contextlib.closing(connect(address, timeout)) as client:
        return [
            tables.make_table(dataclasses.replace(info, signature=client.signature(name)))
            for name, info in sorted(client.tables().items())
        ]


def from_checkpoint(path: str | Path) -> list[Table]:
    """Empty copies of the tables in a Reverb checkpoint. `Server(tables, fallback=path)` then fills them."""
    return [tables.make_table(info) for info in checkpoints.describe_tables(Path(path))]
