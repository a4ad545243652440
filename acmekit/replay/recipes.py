"""Common tables, and empty copies of others. A `spec` is a nest of specs, or an example item."""

import dataclasses
from pathlib import Path
from typing import Any

from acmekit.errors import UsageError
from acmekit.replay import signatures
from acmekit.replay.backend import load_tensorflow, table_module
from acmekit.replay.base import connect
from acmekit.replay.tables import TableInfo, describe, from_reverb, parse_selector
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

_NO_LIMIT = float("inf")


def _table(name: str, sampler: str, max_size: int, spec: Nest, min_size: int = 1, times: int = 0) -> Any:
    info = TableInfo(name, sampler, "Fifo", max_size, times, 1.0, min_size, -_NO_LIMIT, _NO_LIMIT, None)
    return table_like(info, None if spec is None else signatures.signature(spec))


def uniform(name: str, max_size: int, spec: Nest = None, min_size: int = 1) -> Any:
    """Every item is equally likely, and the oldest leave first."""
    return _table(name, "Uniform", max_size, spec, min_size)


def prioritized(name: str, max_size: int, spec: Nest = None, min_size: int = 1, exponent: float = 0.6) -> Any:
    """Items are drawn in proportion to priority^exponent, and the oldest leave first."""
    if not 0 <= exponent < _NO_LIMIT:  # Reverb would abort the process.
        raise UsageError(f"the priority exponent must be finite and at least 0, but it is {exponent}.")
    return _table(name, f"Prioritized({exponent:.15g})", max_size, spec, min_size)


def queue(name: str, max_size: int, spec: Nest = None) -> Any:
    """Each item is read once, in order. Writers wait while it is full."""
    return table_module().Table.queue(name, max_size, signature=None if spec is None else signatures.signature(spec))


def evaluation(name: str, max_size: int, spec: Nest = None) -> Any:
    """Each item is read once, in order. Writers never wait: when it is full, the oldest item leaves unread."""
    return _table(name, "Fifo", max_size, spec, times=1)


def variables(name: str, spec: Nest = None) -> Any:
    """Holds only the newest item, which any number of readers can fetch."""
    return _table(name, "Lifo", 1, spec)


def max_heap(main: Any) -> Any:
    """`<main>/max_heap`, whose sample is the item of `main` with the highest priority.

    acmekit's clients repeat in it each insert into `main` and each priority update there.
    """
    return _side_table(main, "max_heap", "MaxHeap")


def min_heap(main: Any) -> Any:
    """`<main>/min_heap`: as `max_heap`, with the lowest priority."""
    return _side_table(main, "min_heap", "MinHeap")


def _side_table(main: Any, suffix: str, sampler: str) -> Any:
    info = describe(main)
    if info.remover != "Fifo" or info.max_times_sampled:
        raise UsageError(
            f"a side table cannot tell which items leave table {info.name!r}.\n"
            "Give that table a Fifo remover and no max_times_sampled."
        )
    return _table(f"{info.name}/{suffix}", sampler, info.max_size, main.info.signature)


def copy_of(table: Any, **changes: Any) -> Any:
    """An empty copy of a table, or of its `info`. `changes` are fields of `TableInfo`, such as `name`."""
    info = getattr(table, "info", table)
    if not (hasattr(info, "described") or hasattr(info, "rate_limiter_info")):
        raise UsageError(f"a {type(table).__name__} cannot be copied.\nGive a Table or its .info, or use from_server.")
    described = info.described if hasattr(info, "described") else from_reverb(info, None)
    return table_like(dataclasses.replace(described, **changes), info.signature)


def from_server(address: str, timeout: float = 30) -> list[Any]:
    """Empty copies of a running server's tables."""
    client = connect(address, timeout)
    return [table_like(info, client.signature(name)) for name, info in sorted(client.tables().items())]


def from_checkpoint(path: str | Path) -> list[Any]:
    """Empty copies of the tables in a Reverb checkpoint. `Server(tables, fallback=path)` then fills them."""
    tf = load_tensorflow()
    from reverb.cc import schema_pb2
    from reverb.cc.checkpointing import checkpoint_pb2
    from reverb.reverb_types import TableInfo as ReverbInfo

    file, tables = newest_checkpoint(Path(path)) / "tables.tfrecord", []
    try:
        compression = (
            "ZLIB" if file.with_name("items.tfrecord").exists() else ""
        )  # Both came with Reverb 0.14's layout.
        for record in tf.data.TFRecordDataset(str(file), compression).as_numpy_iterator():
            saved = checkpoint_pb2.PriorityTableCheckpoint.FromString(record)
            limits = ("samples_per_insert", "min_size_to_sample", "min_diff", "max_diff")
            info = schema_pb2.TableInfo(
                name=saved.table_name,
                sampler_options=saved.sampler,
                remover_options=saved.remover,
                max_size=saved.max_size,
                max_times_sampled=saved.max_times_sampled,
                rate_limiter_info={name: getattr(saved.rate_limiter, name) for name in limits},
                signature=saved.signature if saved.HasField("signature") else None,
            )
            tables.append(copy_of(ReverbInfo.from_serialized_proto(info.SerializeToString())))
    except tf.errors.OpError as error:
        raise UsageError(f"the Reverb checkpoint in {file.parent} is damaged: {error.message}") from None
    return tables


def newest_checkpoint(path: Path) -> Path:
    """The checkpoint that is at this path, in it, or in the run directory there."""
    found = [done.parent for pattern in ("replay/snapshots/*/DONE", "*/DONE", "DONE") for done in path.glob(pattern)]
    if not found:
        raise UsageError(f"there is no Reverb checkpoint in {path}.\nGive one, or a run that used --save-replay.")
    return max(found).resolve()


def table_like(info: TableInfo, signature: Nest) -> Any:
    """An empty table with these settings. Reverb does not report a table's extensions, so it has none."""
    module = table_module()
    return module.Table(
        name=info.name,
        sampler=_selector(module.selectors, info.sampler),
        remover=_selector(module.selectors, info.remover),
        max_size=info.max_size,
        rate_limiter=_limiter(module.rate_limiters, info),
        max_times_sampled=info.max_times_sampled,
        signature=signature,
    )


def _selector(selectors: Any, description: str) -> Any:
    name, arguments = parse_selector(description)
    return getattr(selectors, name)(*arguments)


def _limiter(limiters: Any, info: TableInfo) -> Any:
    if not info.has_ratio:
        return limiters.MinSize(info.min_size)
    if (info.samples_per_insert, info.min_size, info.min_diff) == (1, 1, 0) and float(info.max_diff).is_integer():
        return limiters.Queue(int(info.max_diff))
    return limiters.SampleToInsertRatio(info.samples_per_insert, info.min_size, (info.min_diff, info.max_diff))
