"""A saved `ReplayBuffer`: a directory with `buffer.json` and the engine's own snapshot."""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from acmekit.errors import RunError, UsageError
from acmekit.replay import recipes
from acmekit.replay.client import ReplayClient
from acmekit.replay.declarations import Table
from acmekit.replay.engine import EngineName
from acmekit.replay.memory import snapshots
from acmekit.replay.memory.client import MemoryClient
from acmekit.replay.reverb.checkpoints import newest_checkpoint
from acmekit.replay.tables import make_table

_SETTINGS = "buffer.json"
_MEMORY = "memory.zip"
_REVERB = "reverb"


class BufferSettings(NamedTuple):
    """The contents of buffer.json: what a buffer knows beyond its tables."""

    name: str
    min_size: int | None
    max_priorities: dict[str, float]
    compress: bool = False


class SavedBuffer(NamedTuple):
    """All that is needed to open a saved buffer again."""

    settings: BufferSettings
    engine: EngineName
    tables: list[Table]
    snapshot: Path


def save(client: ReplayClient, path: Path, settings: BufferSettings) -> None:
    """Writes a client's tables into a directory. It replaces only the files of an earlier saved buffer."""
    if path.exists() and not (path / _SETTINGS).exists() and (path.is_file() or any(path.iterdir())):
        raise UsageError(f"{path} exists and is not a saved buffer.\nChoose another path.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as partial:
            new = Path(partial)
            _save_tables(client, new)
            (new / _SETTINGS).write_text(json.dumps(settings._asdict()))
            path.mkdir(exist_ok=True)
            _swap_in(new, path)
    except OSError as error:
        raise RunError(f"cannot save the buffer to {path}: {error.strerror or error}.") from None


def _swap_in(new: Path, path: Path) -> None:
    """Replaces a saved buffer's entries one by one, as the user may keep other files there. A failure undoes it."""
    with contextlib.ExitStack() as undo:
        for name in (_MEMORY, _REVERB, _SETTINGS):
            for source, target in [(path / name, new / f"old-{name}"), (new / name, path / name)]:
                if source.exists():
                    source.rename(target)
                    undo.callback(target.rename, source)
        undo.pop_all()


def _save_tables(client: ReplayClient, folder: Path) -> None:
    if isinstance(client, MemoryClient):
        client.save(folder / _MEMORY)
        return
    checkpoint = Path(str(client.snapshot()))
    if not checkpoint.is_dir():
        raise UsageError(f"the server saved to {checkpoint} on its own host.\nCall save there.")
    shutil.copytree(checkpoint, folder / _REVERB)


def read(path: Path) -> SavedBuffer:
    """What `save` wrote into a directory, with empty tables for its snapshot to fill."""
    try:
        settings = BufferSettings(**json.loads((path / _SETTINGS).read_bytes()))
    except (OSError, ValueError, TypeError):
        raise UsageError(f"{path} holds no saved buffer.\nGive the directory that save wrote.") from None
    if (path / _MEMORY).exists():
        tables = [make_table(info) for info in snapshots.describe_tables(path / _MEMORY)]
        return SavedBuffer(settings, "memory", tables, path / _MEMORY)
    checkpoint = newest_checkpoint(path / _REVERB)
    return SavedBuffer(settings, "reverb", recipes.from_checkpoint(checkpoint), checkpoint)
