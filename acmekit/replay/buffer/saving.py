"""A saved `ReplayBuffer`: a directory with `buffer.json` and the engine's own snapshot."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from acmekit.errors import RunError, UsageError
from acmekit.replay import recipes
from acmekit.replay.declarations import Table
from acmekit.replay.engine import EngineName
from acmekit.replay.memory import snapshots
from acmekit.replay.memory.client import MemoryClient
from acmekit.replay.protocols import ReplayClient
from acmekit.replay.reverb.checkpoints import newest_checkpoint
from acmekit.replay.spec import TableSpec
from acmekit.replay.tables import make_table

_NOTE = "buffer.json"
_MEMORY = "memory.zip"
_REVERB = "reverb"


class BufferNote(NamedTuple):
    """The contents of buffer.json: what a buffer knows beyond its tables."""

    name: str
    min_size: int | None
    max_priorities: dict[str, float]
    compress: bool = False


class SavedBuffer(NamedTuple):
    """All that is needed to open a saved buffer again."""

    note: BufferNote
    engine: EngineName
    tables: list[Table]
    snapshot: Path


def save(client: ReplayClient, path: Path, note: BufferNote) -> None:
    """Writes a client's tables into a directory. It replaces only the files of an earlier saved buffer."""
    if path.exists() and not (path / _NOTE).exists() and (path.is_file() or any(path.iterdir())):
        raise UsageError(f"{path} exists and is not a saved buffer.\nChoose another path.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as partial:
            new = Path(partial)
            _save_tables(client, new)
            (new / _NOTE).write_text(json.dumps(note._asdict()))
            path.mkdir(exist_ok=True)
            for name in (_MEMORY, _REVERB, _NOTE):  # One by one, as the user may keep other files there.
                if (path / name).exists():
                    (path / name).rename(new / f"old-{name}")
                if (new / name).exists():
                    (new / name).rename(path / name)
    except OSError as error:
        raise RunError(f"cannot save the buffer to {path}: {error.strerror or error}.") from None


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
        note = BufferNote(**json.loads((path / _NOTE).read_bytes()))
    except (OSError, ValueError, TypeError):
        raise UsageError(f"{path} holds no saved buffer.\nGive the directory that save wrote.") from None
    if (path / _MEMORY).exists():
        specs = [TableSpec.of(saved.info, saved.signature) for saved in snapshots.contents(path / _MEMORY)]
        return SavedBuffer(note, "memory", [make_table(spec) for spec in specs], path / _MEMORY)
    checkpoint = newest_checkpoint(path / _REVERB)
    return SavedBuffer(note, "reverb", recipes.from_checkpoint(checkpoint), checkpoint)
