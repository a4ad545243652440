"""Starts a run's replay, from its snapshot when it has one."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from acmekit import replay
from acmekit.errors import UsageError
from acmekit.launch import channels
from acmekit.launch.agent import SAMPLER, seeds
from acmekit.launch.experiment import Job
from acmekit.replay.packed import packed_table
from acmekit.replay.signatures import columns
from acmekit.replay.tables import differences

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def local_client(job: Job, tables: Sequence[Any]) -> Iterator[Any]:
    """The client of a run in one process, on the engine that it asks for."""
    if job.options.replay == "reverb":
        with start_server(job, tables) as server:
            yield server.client()
        return
    snapshot, start = job.directory.memory_snapshot, job.directory.checkpoints.count()
    client = replay.MemoryClient(tables, seeds(job.experiment.seed, SAMPLER, start=start)[0], snapshot)
    if snapshot.exists():
        _log.info(f"restored {sum(table.size for table in client.tables().values()):,} items from {snapshot}")
    with contextlib.closing(client):
        yield client


def start_server(
    job: Job, tables: Sequence[Any], port: int | None = None, fallback: Path | None = None
) -> replay.Server:
    directory, options = job.directory, job.options
    declared = [replay.describe(table) for table in tables]
    if reserved := [table.name for table in declared if table.name.startswith(channels.PREFIX)]:
        raise UsageError(f"names that start with {channels.PREFIX} are the launcher's.\nRename table {reserved[0]!r}.")
    source = directory.snapshots if directory.has_snapshot() else fallback
    # Reverb refuses a snapshot with a table that is not declared, and another launcher may have added more.
    names = sorted({*channels.names(job), *directory.read("replay/channels").get("names", ())})
    if options.save_replay:
        directory.write("replay/channels", {"names": names})
    if options.listen_all:
        _log.warning("replay is open to other hosts, and Reverb has no authentication: anyone who connects can write")
    way_out = f"To start with empty tables, {'leave out --fallback' if source == fallback else f'delete {source}'}."
    with contextlib.ExitStack() as stack:
        try:
            every = [*(map(packed_table, tables) if options.pack_replay else tables), *map(channels.make_table, names)]
            places = {"snapshots": directory.snapshots, "fallback": fallback}
            server = stack.enter_context(replay.Server(every, port=port, listen_all=options.listen_all, **places))
        except (RuntimeError, ValueError) as error:
            if source is None or hasattr(error, "exit_status"):
                raise
            raise UsageError(f"the replay snapshot in {source} does not load: {error}\n{way_out}") from None
        if source:
            client = server.client()
            # Reverb lets a snapshot's settings win without a word.
            require_as_declared(client, declared, "the replay snapshot", f"Go back to those settings. {way_out}")
            for name in names:
                client.reset(name)
            _log.info(f"restored {sum(table.size for table in client.tables().values()):,} items from {source}")
        stack.pop_all()
    return server


def require_as_declared(client: Any, declared: Sequence[replay.TableInfo], holder: str, way_out: str) -> None:
    served = client.tables()
    for table in declared:
        if table.name not in served:
            raise UsageError(f"{holder} has no table {table.name!r}.\n{way_out}")
        signature = client.signature(table.name)
        actual = dataclasses.replace(
            served[table.name], signature=None if None in (table.signature, signature) else columns(signature)
        )
        if changes := differences(actual, table):
            raise UsageError(f"table {table.name!r} has other settings in {holder}: {changes}.\n{way_out}")
