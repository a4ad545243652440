"""The replay node."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from acmekit.distributed import control
from acmekit.distributed.addresses import own_hosts
from acmekit.distributed.replay_service import open_replay
from acmekit.replay import MemoryClient, ReplayClient
from acmekit.replay.served.server import MemoryServer
from acmekit.runs.nodes import NodeFiles
from acmekit.training.bound_builder import BoundBuilder
from acmekit.training.context import RunContext


class Serving(NamedTuple):
    """The port of a server in this process, and a client of it."""

    port: int
    client: ReplayClient


@contextlib.contextmanager
def serving(context: RunContext, port: int | None = None, fallback: Path | None = None) -> Iterator[Serving]:
    """Serves the run's tables on its engine, and says where in the run directory. See `open_replay`."""
    if context.options.replay == "memory":
        with serving_memory(context, port, fallback) as server:
            yield Serving(server.port, server.client())
    else:
        tables = BoundBuilder(context.experiment, context.spaces).make_tables()
        with open_replay(context, tables, port, fallback) as client:
            port = int(client.server_address.rpartition(":")[2])
            _announce(context, port)
            yield Serving(port, client)


@contextlib.contextmanager
def serving_memory(
    context: RunContext, port: int | None = None, fallback: Path | None = None
) -> Iterator[MemoryServer]:
    """`serving` on the memory engine. It gives the server itself, for a learner in the same process."""
    tables = BoundBuilder(context.experiment, context.spaces).make_tables()
    channels = [control.spec_of(name) for name in control.channel_names(context.options)]
    with open_replay(context, tables, fallback=fallback) as own:
        assert isinstance(own, MemoryClient)
        with MemoryServer(own, channels, port, context.options.listen_all) as server:
            _announce(context, server.port)
            yield server


def _announce(context: RunContext, port: int) -> None:
    hosts = own_hosts() if context.options.listen_all else []
    NodeFiles(context.directory).write_addresses([f"{host}:{port}" for host in hosts or ["localhost"]])
