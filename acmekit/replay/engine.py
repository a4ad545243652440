"""Opens a replay engine. Callers get a `ReplayClient`, and need not know which engine is behind it."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, Protocol, cast

from acmekit.errors import UsageError
from acmekit.replay.client import BaseClient, ClientView, ReplayClient
from acmekit.replay.declarations import Table
from acmekit.replay.memory.client import MemoryClient, why_reverb_is_needed
from acmekit.replay.reverb.loading import quiet_reverb
from acmekit.replay.reverb.server import Server, connect
from acmekit.replay.spec.table import main_tables
from acmekit.replay.tables import describe

EngineName = Literal["reverb", "memory"]


def engine_for(tables: Sequence[Table], needs_reverb: bool = False) -> EngineName:
    """The engine for a caller that has chosen none: memory, unless the caller or one of the tables needs Reverb."""
    return "reverb" if needs_reverb or why_reverb_is_needed([describe(table) for table in tables]) else "memory"


@contextlib.contextmanager
def open_engine(
    engine: str,
    tables: Sequence[Table],
    *,
    seed: int = 0,
    snapshots: Path | None = None,
    fallback: Path | None = None,
    start_empty: bool = False,
    port: int | None = None,
    listen_all: bool = False,
    quiet: bool = False,
    compress: bool = False,
) -> Iterator[ReplayClient]:
    """Runs tables in this process until the block ends, and yields a client of them.

    Args:
        engine: "reverb" or "memory".
        tables: What a builder declared.
        seed: Seeds the memory engine's sampling. Reverb's cannot be seeded.
        snapshots: Where the engine saves its tables, and starts from if they are there. For Reverb it is a
            directory, and for the memory engine a file.
        fallback: A snapshot to start from while `snapshots` holds none.
        start_empty: Loads neither.
        port: Where Reverb listens; by default, on a free port.
        listen_all: Opens Reverb to other hosts.
        quiet: Drops Reverb's log lines.
        compress: Has the memory engine compress images, as Reverb always does.
    """
    if engine == "memory":
        client = MemoryClient(tables, seed, snapshots or fallback, start_empty, compress, fallback=fallback)
        with contextlib.closing(client):
            yield client
    else:
        if compress and main_tables([table.name for table in tables]):
            raise UsageError("Reverb does not compress a table that has side tables.\nUse the memory engine.")
        with quiet_reverb() if quiet else contextlib.nullcontext():
            server = Server(
                tables,
                port=port,
                snapshots=snapshots,
                fallback=fallback,
                listen_all=listen_all,
                start_empty=start_empty,
            )
            with server:
                yield server.client()


class HasServerAddress(Protocol):
    """Any client, including a plain `reverb.Client`."""

    @property
    def server_address(self) -> str:
        """HOST:PORT of the server."""


def as_client(client: HasServerAddress) -> ReplayClient:
    """An acmekit client for the same server as a plain `reverb.Client`. An acmekit client is returned as it is."""
    if isinstance(client, BaseClient | ClientView):
        return cast(ReplayClient, client)
    return connect(client.server_address)
