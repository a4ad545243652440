"""What reading and writing a data set share: where its files lie, its spaces, and the libraries for both."""

import importlib.util
import os
from pathlib import Path

import gymnasium
import numpy as np

from acmekit.errors import UsageError
from acmekit.trees import Nest

FOLDER = "data"
METADATA = "metadata.json"
EPISODES = "main_data.hdf5"


def require_minari() -> None:
    """Refuses to go on without the `data` extra."""
    if not all(map(importlib.util.find_spec, ("minari", "h5py"))):
        raise UsageError("data sets need Minari, which is not installed.\nRun: pip install 'acmekit[data]'")


def locate(name: str | os.PathLike[str]) -> Path:
    """The absolute path of a data set, given its directory or the id of one that `minari download` has fetched."""
    path = Path(name).expanduser()
    downloaded = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser() / path
    return Path(os.path.abspath(downloaded if downloaded.exists() and not path.exists() else path))


def gymnasium_space(leaves: Nest) -> gymnasium.Space:
    """The Gymnasium space that a `Space`'s leaves describe. Its keys are text, as those of the files are."""
    if isinstance(leaves, dict):
        return gymnasium.spaces.Dict({str(key): gymnasium_space(child) for key, child in leaves.items()})
    if isinstance(leaves, tuple):
        return gymnasium.spaces.Tuple(map(gymnasium_space, leaves))
    low, high = (np.broadcast_to(bound, leaves.shape) for bound in leaves.bounds())
    if leaves.kind == "Discrete":
        return gymnasium.spaces.Discrete(int(high - low) + 1, start=int(low))
    if leaves.kind == "MultiDiscrete":
        return gymnasium.spaces.MultiDiscrete((high - low + 1).astype(int), start=low.astype(int))
    if "int" in leaves.dtype:  # As floats, the widest bounds have been rounded past what the dtype holds.
        limits = np.iinfo(leaves.dtype)
        low, high = np.maximum(low, limits.min), np.minimum(high, np.nextafter(limits.max + 1.0, 0))
    dtype = np.dtype(leaves.dtype).type
    return gymnasium.spaces.Box(np.array(low, dtype), np.array(high, dtype), tuple(leaves.shape), dtype)
