"""A saved `ReplayBuffer`: a directory with `buffer.json` and the engine's own snapshot."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from acmekit.errors import RunError, UsageError
from acmekit.replay import recipes
from acmekit.replay.memory import snapshots

_NOTE, _MEMORY, _REVERB = "buffer.json", "memory.zip", "reverb"


def save(client: Any, path: Path, note: dict[str, Any]) -> None:
    if path.exists() and not (path / _NOTE).exists() and (path.is_file() or any(path.iterdir())):
        raise UsageError(f"{path} exists and is not a saved buffer.\nChoose another path.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as partial:
            new = Path(partial)
            if client.is_local:
                client.save(new / _MEMORY)
            elif (checkpoint := Path(client.snapshot())).is_dir():
                shutil.copytree(checkpoint, new / _REVERB)
            else:
                raise UsageError(f"the server saved to {checkpoint} on its own host.\nCall save there.")
            (new / _NOTE).write_text(json.dumps(note))
            path.mkdir(exist_ok=True)
            for name in (_MEMORY, _REVERB, _NOTE):  # One by one, as the user may keep other files there.
                if (path / name).exists():
                    (path / name).rename(new / f"old-{name}")
                if (new / name).exists():
                    (new / name).rename(path / name)
    except OSError as error:
        raise RunError(f"cannot save the buffer to {path}: {error.strerror or error}.") from None


def arguments(path: Path) -> dict[str, Any]:
    """Those with which `ReplayBuffer` starts from this directory."""
    try:
        note = dict(json.loads((path / _NOTE).read_bytes()))
    except (OSError, ValueError, TypeError):
        raise UsageError(f"{path} holds no saved buffer.\nGive the directory that save wrote.") from None
    if (path / _MEMORY).exists():
        tables = [recipes.table_like(info, signature) for info, signature, _ in snapshots.contents(path / _MEMORY)]
        return note | {"engine": "memory", "tables": tables, "_saved": path / _MEMORY}
    saved = recipes.newest_checkpoint(path)
    return note | {"engine": "reverb", "tables": recipes.from_checkpoint(saved), "_saved": saved}
