"""Replay tables, their clients, and the engines that run them.

- `spec` is what all engines agree on, above all `TableInfo`, the record of a table.
- `tables` and `recipes` declare tables, `engine` starts them, and `client` is what a builder then calls.
- `memory` holds them in this process, `served` puts that behind a socket, and `reverb` runs them on Reverb.
- `buffer` is replay without an agent.

Reverb is imported on first use, and only by `acmekit.replay.reverb`.
"""

from typing import TYPE_CHECKING, Any

from acmekit.replay import recipes
from acmekit.replay.buffer.buffer import ReplayBuffer
from acmekit.replay.buffer.episodes import TrajectoryWriter, Windows, windows
from acmekit.replay.client import ReplayClient
from acmekit.replay.datasets import Dataset, Prefetcher
from acmekit.replay.engine import as_client
from acmekit.replay.memory.client import MemoryClient
from acmekit.replay.reverb.loading import has_reverb
from acmekit.replay.reverb.server import Server, client_class
from acmekit.replay.spec import TableInfo
from acmekit.replay.spec.samples import ReplaySample, SampleInfo
from acmekit.replay.spec.signatures import FieldSpec
from acmekit.replay.tables import check_tables, describe, ratio_limiter, signature, table_module

if TYPE_CHECKING:  # Where Reverb is installed, the first three are its own, which take the same arguments.
    from acmekit.replay.declarations import Table, rate_limiters, selectors
    from acmekit.replay.reverb.client import Client

__all__ = [
    "Client",
    "Dataset",
    "FieldSpec",
    "MemoryClient",
    "Prefetcher",
    "ReplayBuffer",
    "ReplayClient",
    "ReplaySample",
    "SampleInfo",
    "Server",
    "Table",
    "TableInfo",
    "TrajectoryWriter",
    "Windows",
    "as_client",
    "check_tables",
    "describe",
    "has_reverb",
    "rate_limiters",
    "ratio_limiter",
    "recipes",
    "selectors",
    "signature",
    "windows",
]


def __getattr__(name: str) -> Any:
    if name in ("Table", "rate_limiters", "selectors"):
        return getattr(table_module(), name)
    if name == "Client":
        return client_class()
    raise AttributeError(f"module 'acmekit.replay' has no attribute {name!r}")
