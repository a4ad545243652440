"""The replay node."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from acmekit.distributed.addresses import own_hosts
from acmekit.distributed.replay_service import open_replay
from acmekit.replay import ReplayClient
from acmekit.runs.nodes import NodeFiles
from acmekit.training.bound_builder import BoundBuilder
from acmekit.training.context import RunContext


@contextlib.contextmanager
def serving(context: RunContext, port: int | None = None, fallback: Path | None = None) -> Iterator[ReplayClient]:
    """Serves the run's tables, says where in the run directory, and yields a client. See `open_replay`."""
    tables = BoundBuilder(context.experiment, context.spaces).make_tables()
    with open_replay(context, tables, port, fallback) as client:
        hosts = own_hosts() if context.options.listen_all else []
        NodeFiles(context.directory).write_addresses([f"{host}:{port_of(client)}" for host in hosts or ["localhost"]])
        yield client


def port_of(client: ReplayClient) -> str:
    """The port of a client's server."""
    return client.server_address.rpartition(":")[2]
