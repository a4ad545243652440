"""Reads episodes from Minari's files, in HDF5, Arrow or Parquet.

Minari's own readers go by a flag that older data sets lack to tell JPEG from raw pixels, and cut Arrow's long episodes
into pieces.
"""

import importlib.util
import io
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from acmekit import specs
from acmekit.data import layout
from acmekit.errors import UsageError
from acmekit.system.logs import warn_once
from acmekit.trees import Nest

_log = logging.getLogger(__name__)

_COLUMNS = ("observations", "actions", "rewards", "terminations")


def episodes(folder: Path, data_format: str, numbers: Iterable[int]) -> Iterator[dict[str, Nest]]:
    """The `_COLUMNS` of each episode as nested dictionaries of arrays, and its action masks if its infos hold any."""
    if data_format == "hdf5":
        return _hdf5_episodes(folder, numbers)
    if data_format in ("arrow", "parquet"):
        if not importlib.util.find_spec("pyarrow"):
            raise UsageError(f"the data set {folder.parent} is in the {data_format} format.\nRun: pip install pyarrow")
        return _arrow_episodes(folder, data_format, numbers)
    raise ValueError(f"its data_format is {data_format!r:.80}, not hdf5, arrow or parquet")


def _hdf5_episodes(folder: Path, numbers: Iterable[int]) -> Iterator[dict[str, Nest]]:
    import h5py

    def arrays(node: Any) -> Nest:
        if isinstance(node, h5py.Group):
            return {key.removeprefix("_index_"): arrays(child) for key, child in node.items()}
        return node[()]

    with h5py.File(folder / layout.EPISODES, "r") as file:
        for number in numbers:
            group = file[f"episode_{number}"]
            episode = {name: arrays(group[name]) for name in _COLUMNS}
            if f"infos/{specs.MASK}" in group:
                episode[specs.MASK] = arrays(group["infos"][specs.MASK])
            yield episode


def _arrow_episodes(folder: Path, data_format: str, numbers: Iterable[int]) -> Iterator[dict[str, Nest]]:
    pyarrow = importlib.import_module("pyarrow")
    datasets = importlib.import_module("pyarrow.dataset")

    def arrays(column: Any) -> Nest:
        if pyarrow.types.is_struct(column.type):
            return {field.name: arrays(column.field(field.name)) for field in column.type}
        if pyarrow.types.is_fixed_size_list(column.type):
            return arrays(column.flatten()).reshape(len(column), -1)
        return column.to_numpy(zero_copy_only=False)

    for number in numbers:
        files = datasets.dataset(folder / str(number), format=data_format, ignore_prefixes=["_", ".", "meta"])
        table = files.to_table()
        episode = {"observations": arrays(table["observations"].combine_chunks())}
        for name in _COLUMNS[1:]:  # These are padded to the length of the observations.
            episode[name] = arrays(table[name].combine_chunks()[:-1])
        infos = table["infos"].combine_chunks() if "infos" in table.column_names else None
        if infos is not None and infos.type.get_field_index(specs.MASK) >= 0:
            episode[specs.MASK] = np.array(infos.field(specs.MASK).to_pylist())
        yield episode


def values_of(space: gymnasium.Space, stored: Nest) -> Nest:
    """A column of an episode as values of its space, along a leading axis."""
    if isinstance(space, gymnasium.spaces.Dict):
        return {key: values_of(child, stored[key]) for key, child in space.items()}
    if isinstance(space, gymnasium.spaces.Tuple):
        return tuple(values_of(child, stored[str(index)]) for index, child in enumerate(space))
    if isinstance(stored, Mapping) or not space.shape or not len(stored):
        return stored
    if len(space.shape) > 1 and _is_jpeg(stored[0]):
        return _from_jpeg(stored)
    if stored.shape[1:] == (np.prod(space.shape),):  # Arrow's rows are flat.
        return stored.reshape(-1, *space.shape)
    return stored


def _is_jpeg(frame: object) -> bool:
    if isinstance(frame, np.ndarray) and frame.dtype == np.uint8 and frame.ndim == 1:
        frame = frame.tobytes()
    return isinstance(frame, bytes) and frame.startswith(b"\xff\xd8\xff") and frame.endswith(b"\xff\xd9")


def _from_jpeg(frames: Iterable[Any]) -> np.ndarray:
    from PIL import Image

    warn_once(
        _log,
        "the data set's images were stored as JPEG, so they differ from the environment's: little for a photograph, "
        "but a grid of codes is ruined. Record it again with jpeg_encoding=False, or with `acmekit record`.",
    )
    return np.stack([np.asarray(Image.open(io.BytesIO(frame))) for frame in frames])
