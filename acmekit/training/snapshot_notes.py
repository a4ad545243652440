"""replay/snapshot.json, which ties each engine's replay snapshot to a checkpoint and to the settings of its items."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from acmekit import acme_compat
from acmekit.replay import TableInfo
from acmekit.runs import RunDirectory, migrate
from acmekit.runs.record import Aspect, RunRecord
from acmekit.runs.status import Progress
from acmekit.system import files
from acmekit.training.context import RunContext

_FILE = "replay/snapshot"
_ENGINES = ("reverb", "memory")
# For a config that has no `item_settings`, such as one of Acme's.
_USUAL_ITEM_SETTINGS = ("discount", "n_step")
_CODE_OF_THE_TASK = re.compile(r"(environment|wrapper_\d+)_code")


@dataclasses.dataclass(frozen=True)
class SnapshotNote:
    """What a run was when its replay was saved."""

    actor_steps: int | None
    """The steps of the checkpoint that was saved with it, or None if that is not known."""
    settings: dict[str, Any]
    """The builder's settings, and the environment's arguments and wrappers."""
    tables: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The tables' own settings, by names such as "priority_table max_size"."""


def read(directory: RunDirectory, engine: str) -> SnapshotNote | None:
    """The note on this engine's snapshot, if there are both."""
    content = directory.read(_FILE).get(engine) if directory.has_snapshot(engine) else None
    return files.from_json(SnapshotNote, migrate.snapshot_note(content)) if content else None


def write(directory: RunDirectory, engine: str, actor_steps: int | None, tables: Sequence[TableInfo] = ()) -> None:
    """Notes that this engine's snapshot belongs to the checkpoint at `actor_steps`, and to the run's saved settings."""
    run = RunRecord.read(directory)
    note = SnapshotNote(actor_steps, run.values(Aspect.SETTINGS), _table_settings(run, tables))
    directory.write(_FILE, directory.read(_FILE) | {engine: dataclasses.asdict(note)})


def write_missing(directory: RunDirectory) -> None:
    """Gives a note to any snapshot without one, as after a kill. Call it before config.json is replaced."""
    for engine in _ENGINES:
        if directory.has_snapshot(engine) and not read(directory, engine):
            options = RunRecord.read(directory).options
            is_current = options.save_replay is not False and options.replay == engine
            write(directory, engine, Progress.at(directory.checkpoints.latest()).actor_steps if is_current else None)


def changes(context: RunContext, tables: Sequence[TableInfo]) -> str:
    """Why the run's snapshot does not suit this launch and these tables, in words, or "" if it does."""
    note = read(context.directory, context.options.replay)
    if note is None:
        return ""
    if not (context.directory.checkpoints.count() or context.options.save_replay):
        return "the run starts again from its beginning"
    run = RunRecord.read(context.directory)
    config = acme_compat.config_of(context.experiment.builder)
    names = (*getattr(config, "item_settings", _USUAL_ITEM_SETTINGS), "env_arg", "--wrapper")
    found = _differences(note.settings, run.values(Aspect.SETTINGS), names)
    for change in run.changes:
        if _CODE_OF_THE_TASK.fullmatch(change.name) and change.actor_steps >= (note.actor_steps or 0):
            found.append(f"the code of the {change.name.removesuffix('_code')} has changed")
    if not (found or context.options.save_replay):  # With --save-replay, the engine refuses other tables.
        found = _differences(note.tables, _table_settings(run, tables), list(note.tables))
    return "; ".join(dict.fromkeys(found))


def _differences(then: Mapping[str, object], now: Mapping[str, object], names: Sequence[str]) -> list[str]:
    shared = [name for name in names if name in then and name in now]
    return [f"{name} was {then[name]} and is now {now[name]}" for name in shared if then[name] != now[name]]


def _table_settings(run: RunRecord, tables: Sequence[TableInfo]) -> dict[str, Any]:
    settings: dict[str, Any] = {"pack_replay": run.options.replay == "reverb" and run.options.pack_replay}
    for table in tables:
        for name, value in table.settings().items():
            settings[f"{table.name} {name}"] = value
    return settings
