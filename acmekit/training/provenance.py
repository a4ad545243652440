"""What a run records of where its settings and its data came from."""

import functools
import hashlib
from pathlib import Path
from typing import Any

from acmekit import acme_compat, protocols
from acmekit.builders.offline import DatasetConfig
from acmekit.data import layout
from acmekit.errors import UsageError
from acmekit.training.experiment import Experiment

_CHUNK_BYTES = 2**20


def describe(experiment: Experiment) -> dict[str, Any]:
    """Those fields of `RunConfig`."""
    fields: dict[str, Any] = {"dataset_sha256": _dataset_hash(experiment.builder)}
    if resolved := experiment.resolved:
        given = resolved.sources.given
        fields.update(preset=resolved.preset, given=sorted({*given.agent, *given.run}), run_shares=resolved.run_shares)
    return fields


def _dataset_hash(builder: protocols.Builder) -> str | None:
    """The SHA-256 of the files of a builder's data set. None if it has none, which the builder itself may refuse."""
    config = acme_compat.config_of(builder)
    if not (isinstance(config, DatasetConfig) and config.dataset):
        return None
    folders = [Path(config.dataset, layout.FOLDER), Path(config.dataset)]
    folder = next((each for each in folders if (each / layout.METADATA).is_file()), None)
    if folder is None:
        return None
    # HDF5 is one file. Minari's other formats have a numbered folder for each episode.
    paths = [folder / layout.METADATA, folder / layout.EPISODES, *sorted(folder.glob("[0-9]*/*"))]
    digest = hashlib.sha256()
    try:
        for path in filter(Path.is_file, paths):
            status = path.stat()
            digest.update(_file_hash(path, status.st_size, status.st_ctime_ns))
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}.\nCheck the data set's files.") from None
    return digest.hexdigest()


@functools.lru_cache(maxsize=16)
def _file_hash(path: Path, size: int, changed_ns: int) -> bytes:
    """The size and the time are only the cache's key, so that a sweep reads a file once."""
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.digest()
