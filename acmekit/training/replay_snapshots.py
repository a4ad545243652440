"""Decides when a run saves its replay, and saves it."""

import logging
from collections.abc import Sequence

import rich.filesize

from acmekit import acme_compat, replay
from acmekit.errors import RunError
from acmekit.replay.addresses import ServerGone
from acmekit.runs.nodes import NodeFiles, SnapshotLockHeld
from acmekit.training.context import RunContext
from acmekit.training.experiment import Experiment
from acmekit.training.recording import snapshot_notes

_log = logging.getLogger(__name__)

MAX_DEFAULT_BYTES = 10**9


def needs_replay(experiment: Experiment) -> bool:
    """Whether a resumed run would miss its items. An on-policy one drops them, and fixed data is read again."""
    return not (experiment.is_offline or acme_compat.is_on_policy(experiment.builder))


def save(
    context: RunContext,
    client: replay.ReplayClient,
    table_names: Sequence[str],
    actor_steps: int,
    is_last: bool,
) -> None:
    """Takes a snapshot for the checkpoint at `actor_steps`, if the run's `save_replay` calls for one.

    With True, every checkpoint has one. With None, the one that `is_last` of its launch has, up to `MAX_DEFAULT_BYTES`.
    """
    wanted = context.options.save_replay
    if not (wanted or (wanted is None and is_last and needs_replay(context.experiment))):
        return
    try:
        infos = client.tables()
        tables = [infos[name] for name in table_names]
        if wanted or _is_worth_saving(client, tables):
            with NodeFiles(context.directory).saving_replay():
                client.snapshot()
                snapshot_notes.write(context.directory, context.options.replay, actor_steps, tables)
    except (ServerGone, SnapshotLockHeld) as error:  # A server that is requeued comes back, and the run goes on.
        _log.warning(f"{error}, so this checkpoint has no snapshot of its own")
    except (OSError, RunError) as error:
        if wanted:
            raise
        _log.warning(f"the checkpoint is saved, but replay could not be: {error}")


def _is_worth_saving(client: replay.ReplayClient, tables: Sequence[replay.TableInfo]) -> bool:
    if not any(table.size for table in tables if not table.is_queue):
        return False
    size = sum(client.bytes_held(table.name) for table in tables)
    if size > MAX_DEFAULT_BYTES:
        _log.warning(
            f"replay is not saved, as it holds about {rich.filesize.decimal(size)}, above the limit of "
            f"{rich.filesize.decimal(MAX_DEFAULT_BYTES)}. --save-replay saves any size."
        )
    return size <= MAX_DEFAULT_BYTES
