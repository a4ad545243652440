"""The replay node."""

import contextlib
import socket
from collections.abc import Iterator
from pathlib import Path

import psutil

from acmekit import replay
from acmekit.launch.agent import Agent
from acmekit.launch.experiment import Job
from acmekit.launch.nodes.link import ADDRESS_FILE
from acmekit.launch.serving import start_server


@contextlib.contextmanager
def serving(job: Job, port: int | None = None, fallback: Path | None = None) -> Iterator[replay.Server]:
    """Serves the run's tables, and says where in the run directory."""
    with start_server(job, Agent(job.experiment, job.spaces).make_tables(), port, fallback) as server:
        hosts = _own_addresses() if job.options.listen_all else []
        job.directory.write(ADDRESS_FILE, {"addresses": [f"{host}:{server.port}" for host in hosts or ["localhost"]]})
        yield server


def _own_addresses() -> list[str]:
    """Other hosts try these in turn. Container bridges come last, as many hosts share their addresses."""
    interfaces = sorted(psutil.net_if_addrs().items(), key=lambda item: item[0].startswith(("docker", "br-", "virbr")))
    addresses = [each.address for _, found in interfaces for each in found if each.family == socket.AF_INET]
    return [address for address in addresses if not address.startswith("127.")]
