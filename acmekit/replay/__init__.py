"""Tables, clients and the two engines. Reverb is loaded on first use, and by no other package of acmekit."""

import importlib
from typing import TYPE_CHECKING, Any

from acmekit.replay import recipes
from acmekit.replay.backend import has_reverb, load_reverb, table_module
from acmekit.replay.base import as_client
from acmekit.replay.buffer import ReplayBuffer
from acmekit.replay.episodes import TrajectoryWriter, Windows, windows
from acmekit.replay.limiters import ratio_limiter
from acmekit.replay.memory.client import MemoryClient
from acmekit.replay.prefetch import Prefetcher
from acmekit.replay.protocols import Dataset, ReplayClient
from acmekit.replay.samples import ReplaySample, SampleInfo
from acmekit.replay.server import Server
from acmekit.replay.signatures import FieldSpec, signature
from acmekit.replay.tables import TableInfo, check_tables, describe

if TYPE_CHECKING:
    from reverb import Table, rate_limiters, selectors

    from acmekit.replay.client import Client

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
    if name != "Client":
        raise AttributeError(f"module 'acmekit.replay' has no attribute {name!r}")
    load_reverb()
    return importlib.import_module("acmekit.replay.client").Client
