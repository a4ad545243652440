"""Starts a run's replay, from its snapshot when it has one."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from acmekit import acme_compat, protocols, replay
from acmekit.distributed import control
from acmekit.distributed.control_tables import make_control_table
from acmekit.errors import AcmekitError, UsageError
from acmekit.replay.engine import open_engine
from acmekit.replay.memory.snapshots import UnusableSnapshot
from acmekit.replay.signatures import columns
from acmekit.replay.sizing import Storage
from acmekit.replay.spec import differences, total_estimate, warn_unless_memory_suffices
from acmekit.replay.tables import packed_tables
from acmekit.runs.options import Options
from acmekit.system.output import native_output_to
from acmekit.training import seeds
from acmekit.training.context import RunContext
from acmekit.training.recording import snapshot_notes

_log = logging.getLogger(__name__)

_CHANNELS_FILE = "replay/channels"


def open_replay(
    context: RunContext, tables: Sequence["replay.Table"], port: int | None = None, fallback: Path | None = None
) -> contextlib.AbstractContextManager[replay.ReplayClient]:
    """A block in which this process holds the run's tables, on the run's engine. It gives a client of them.

    Args:
        context: The run.
        tables: What its builder declared.
        port: Where Reverb listens; by default, on a free port.
        fallback: A snapshot of the same engine to start from while the run has no snapshot of its own.
    """
    declared = [replay.describe(table) for table in tables]
    _announce_memory(context, declared)
    is_outdated = bool(snapshot_notes.changes(context, declared))
    if context.options.replay == "memory":
        return _open_memory(context, tables, fallback, is_outdated)
    return _open_reverb(context, tables, port, fallback, is_outdated)


def storage_of(builder: protocols.Builder, options: Options) -> Storage:
    """How a run with this builder and these options stores its items."""
    is_packed = options.replay == "reverb" and options.pack_replay
    return Storage(options.replay, is_packed, acme_compat.sequence_period_of(acme_compat.config_of(builder)))


def _announce_memory(context: RunContext, tables: Sequence[replay.TableInfo]) -> None:
    storage = storage_of(context.experiment.builder, context.options)
    estimate = total_estimate(tables, storage)
    unknown = "" if all(table.signature for table in tables) else ", plus the items of tables with no signature"
    _log.info(f"when full, replay will take {estimate}{unknown}")
    warn_unless_memory_suffices(estimate)


@contextlib.contextmanager
def _open_memory(
    context: RunContext, tables: Sequence["replay.Table"], fallback: Path | None, is_outdated: bool
) -> Iterator[replay.ReplayClient]:
    snapshot = context.directory.memory_snapshot
    source = snapshot if snapshot.exists() else fallback
    (seed,) = seeds.derive(context.experiment.seed, seeds.SAMPLER, start=context.directory.checkpoints.count())
    engine = open_engine(
        "memory",
        tables,
        seed=seed,
        snapshots=snapshot,
        fallback=fallback,
        start_empty=is_outdated,
        compress=context.options.compress_replay,
    )
    with contextlib.ExitStack() as stack:
        try:
            client = stack.enter_context(engine)
        except UnusableSnapshot as error:
            if source != fallback:
                raise
            cause = str(error).splitlines()[0]  # Its advice is to delete the file, which is another run's.
            raise UsageError(f"{cause}\nTo start with empty tables, leave out --fallback.") from None
        if source and not is_outdated:
            _log_restored(client, source)
        yield client


@contextlib.contextmanager
def _open_reverb(
    context: RunContext, tables: Sequence["replay.Table"], port: int | None, fallback: Path | None, is_outdated: bool
) -> Iterator[replay.ReplayClient]:
    directory, options = context.directory, context.options
    declared = [replay.describe(table) for table in tables]
    for table in declared:
        if table.name.startswith(control.PREFIX):
            raise UsageError(
                f"names that start with {control.PREFIX} are the launcher's.\nRename table {table.name!r}."
            )
    channels = _channels(context)
    if options.listen_all:
        _log.warning("replay is open to other hosts, and Reverb has no authentication: anyone who connects can write")
    source = directory.snapshots if directory.has_snapshot() else fallback
    if is_outdated:
        source = None
    remedy = "leave out --fallback" if source == fallback else f"delete {source}"
    way_out = f"To start with empty tables, {remedy}."

    served = packed_tables(tables) if options.pack_replay else list(tables)
    served += [make_control_table(name) for name in channels]
    engine = open_engine(
        "reverb",
        served,
        snapshots=directory.snapshots,
        fallback=fallback,
        start_empty=is_outdated,
        port=port,
        listen_all=options.listen_all,
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(native_output_to(directory.log("replay")))
        try:
            client = stack.enter_context(engine)
        except (RuntimeError, ValueError) as error:
            if source is None or isinstance(error, AcmekitError):
                raise
            raise UsageError(f"the replay snapshot in {source} does not load: {error}\n{way_out}") from None
        if source:
            # Reverb lets a snapshot's settings win without a word.
            require_as_declared(client, declared, "the replay snapshot", f"Go back to those settings. {way_out}")
            for name in channels:
                client.reset(name)
            client.awaits_signatures = True  # The restored items are of the kind that this run will write.
            _log_restored(client, source)
        yield client


def _channels(context: RunContext) -> list[str]:
    """This launch's channels and those in the snapshot, since Reverb refuses one with a table that is not declared."""
    earlier = context.directory.read(_CHANNELS_FILE).get("names", ())
    names = sorted({*control.channel_names(context.options), *earlier})
    if context.options.save_replay is not False:
        context.directory.write(_CHANNELS_FILE, {"names": names})
    return names


def _log_restored(client: replay.ReplayClient, source: Path) -> None:
    items = sum(table.size for table in client.tables().values())
    _log.info(f"restored {items:,} items from {source}")


def require_as_declared(
    client: replay.ReplayClient, declared: Sequence[replay.TableInfo], holder: str, way_out: str
) -> None:
    """Raises `UsageError` unless the client's tables have the declared settings. `holder` says where they are from."""
    served = client.tables()
    for table in declared:
        if table.name not in served:
            raise UsageError(f"{holder} has no table {table.name!r}.\n{way_out}")
        signature = client.signature(table.name)
        both_have_one = table.signature is not None and signature is not None
        actual = dataclasses.replace(served[table.name], signature=columns(signature) if both_have_one else None)
        if changes := differences(actual, table):
            raise UsageError(f"table {table.name!r} has other settings in {holder}: {changes}.\n{way_out}")
