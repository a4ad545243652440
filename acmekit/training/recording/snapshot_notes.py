"""replay/snapshot.json, which ties each engine's replay snapshot to a checkpoint and to the settings of its items."""

import dataclasses
from typing import Any

from acmekit import acme_compat
from acmekit.runs import RunDirectory
from acmekit.runs.config import RunConfig
from acmekit.runs.identity import wrappers_in_words
from acmekit.training.context import RunContext

_FILE = "replay/snapshot"
_ENGINES = ("reverb", "memory")
# For a config that has no `item_settings`, such as one of Acme's.
_USUAL_ITEM_SETTINGS = ("discount", "n_step")


@dataclasses.dataclass(frozen=True)
class SnapshotNote:
    """What a run was when its replay was saved."""

    actor_steps: int | None
    """The steps of the checkpoint that was saved with it, or None if that is not known."""
    settings: dict[str, Any]
    """The builder's settings, and the environment's arguments and wrappers."""


def read(directory: RunDirectory, engine: str) -> SnapshotNote | None:
    """The note on this engine's snapshot, if there are both."""
    content = directory.read(_FILE).get(engine) if directory.has_snapshot(engine) else None
    return SnapshotNote(content["actor_steps"], content["settings"]) if content else None


def write(directory: RunDirectory, engine: str, actor_steps: int | None) -> None:
    """Notes that this engine's snapshot belongs to the checkpoint at `actor_steps`, and to the run's saved settings."""
    note = SnapshotNote(actor_steps, _settings(RunConfig.read(directory)))
    directory.write(_FILE, directory.read(_FILE) | {engine: dataclasses.asdict(note)})


def _latest_steps(directory: RunDirectory) -> int:
    """The steps of the run's latest checkpoint, or 0 without one."""
    checkpoint = directory.checkpoints.latest()
    return checkpoint.progress["actor_steps"] if checkpoint else 0


def write_missing(directory: RunDirectory) -> None:
    """Gives a note to a snapshot that has none. Call it before config.json, its only record, is replaced."""
    for engine in _ENGINES:
        if directory.has_snapshot(engine) and not read(directory, engine):
            options = RunConfig.read(directory).options
            is_current = options.save_replay and options.replay == engine
            write(directory, engine, _latest_steps(directory) if is_current else None)


def changes(context: RunContext) -> str:
    """How the settings that shape items differ from those of the run's snapshot, in words, or "" if they do not."""
    note = read(context.directory, context.options.replay)
    if note is None:
        return ""
    then: dict[str, object] = {"--wrapper": []} | note.settings  # An older run had no wrappers.
    now = _settings(RunConfig.read(context.directory))
    config = acme_compat.config_of(context.experiment.builder)
    found = []
    for name in (*getattr(config, "item_settings", _USUAL_ITEM_SETTINGS), "env_arg", "--wrapper"):
        if name in then and name in now and then[name] != now[name]:
            found.append(f"{name} was {then[name]} and is now {now[name]}")
    return "; ".join(found)


def _settings(config: RunConfig) -> dict[str, Any]:
    return config.builder.config | {"env_arg": config.environment.arguments, "--wrapper": wrappers_in_words(config)}
