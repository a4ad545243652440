"""Reverb, loaded on first use. No other package of acmekit imports Reverb or TensorFlow."""

import importlib
from typing import TYPE_CHECKING, Any

from acmekit.replay.backend import load_reverb
from acmekit.replay.limiters import ratio_limiter
from acmekit.replay.prefetch import Prefetcher
from acmekit.replay.samples import ReplaySample, SampleInfo
from acmekit.replay.server import Server
from acmekit.replay.signatures import signature
from acmekit.replay.tables import TableInfo, check_tables, describe

if TYPE_CHECKING:
    from reverb import Table, rate_limiters, selectors

    from acmekit.replay.client import Client, as_client

__all__ = [
    "Client",
    "Prefetcher",
    "ReplaySample",
    "SampleInfo",
    "Server",
    "Table",
    "TableInfo",
    "as_client",
    "check_tables",
    "describe",
    "rate_limiters",
    "ratio_limiter",
    "selectors",
    "signature",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'acmekit.replay' has no attribute {name!r}")
    reverb = load_reverb()
    return getattr(
        importlib.import_module("acmekit.replay.client") if name in ("Client", "as_client") else reverb, name
    )
