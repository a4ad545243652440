"""Starts a run's replay server, from its snapshot when it has one."""

import dataclasses
import json
import logging
from collections.abc import Sequence
from typing import Any

from acmekit import replay
from acmekit.errors import UsageError
from acmekit.launch.experiment import Job

_log = logging.getLogger(__name__)


def start_server(job: Job, tables: Sequence[Any], port: int | None = None) -> replay.Server:
    directory = job.directory
    declared = {table.name: _settings(replay.describe(table)) for table in tables}
    is_restored = directory.has_snapshot()
    if is_restored:
        _require_unchanged(directory.read("replay/tables").get("declared", {}), declared, job)
    uses_snapshots = is_restored or job.options.save_replay
    if uses_snapshots:
        directory.write("replay/tables", {"declared": declared})
    if job.options.listen_all:
        _log.warning("replay is open to other hosts, and Reverb has no authentication: anyone who connects can write")
    snapshots = directory.snapshots if uses_snapshots else None
    try:
        server = replay.Server(tables, port=port, snapshots=snapshots, listen_all=job.options.listen_all)
    except (RuntimeError, ValueError) as error:
        if not is_restored or isinstance(error, UsageError):
            raise
        raise UsageError(f"the replay snapshot does not load: {error}\n{_way_out(job)}") from None
    if is_restored:
        restored = server.client().tables()
        _log.info(f"restored {sum(restored[name].size for name in declared):,} items from the replay snapshot")
    return server


def _settings(table: replay.TableInfo) -> dict[str, Any]:
    values = {field.name: getattr(table, field.name) for field in dataclasses.fields(table) if field.compare}
    return json.loads(json.dumps(values, default=str))


def _require_unchanged(saved: dict[str, Any], declared: dict[str, Any], job: Job) -> None:
    """Reverb would let the snapshot's settings win without a word."""
    for name, old in saved.items():
        if name not in declared:
            raise UsageError(f"the replay snapshot has a table {name!r} that is no longer declared.\n{_way_out(job)}")
        changes = [f"{key} from {old[key]} to {new}" for key, new in declared[name].items() if new != old.get(key, new)]
        if changes:
            raise UsageError(
                f"table {name!r} has changed since the replay snapshot: {'; '.join(changes)}.\n"
                f"Go back to the earlier settings. {_way_out(job)}"
            )


def _way_out(job: Job) -> str:
    return f"To resume with empty tables, delete {job.directory.snapshots.parent}"
