"""Writes a data set.

The file of episodes is written with h5py, because Minari 0.5.3, the last that runs beside Reverb, stores any array of
bytes as a lossy JPEG.
"""

import contextlib
import json
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from acmekit import specs
from acmekit.data import layout
from acmekit.data.episodes import Episode
from acmekit.envs import Space, Spaces
from acmekit.envs.leaves import Leaf
from acmekit.errors import UsageError
from acmekit.trees import Nest

# Every Minari from this one on opens a data set that names it.
_MINARI_VERSION = "0.5.3"


def require_free(path: Path) -> None:
    """Refuses a place in which a data set would overwrite something."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UsageError(f"{path} already exists.\nUse another --out, or delete it.")


@contextlib.contextmanager
def writing(path: Path, spaces: Spaces, description: Mapping[str, object]) -> Iterator[Callable[[Episode], None]]:
    """A block that is given a function with which to add episodes. The data set appears whole, if the block ends well.

    Args:
        path: The data set's directory.
        spaces: The environment's, in whose own dtypes and numbering the episodes are stored.
        description: Further entries of Minari's metadata.
    """
    import h5py

    require_free(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        staging = tempfile.TemporaryDirectory(prefix=f".{path.name}-", dir=path.parent)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}.\nUse another --out.") from None
    with staging:
        folder = Path(staging.name, "set", layout.FOLDER)
        folder.mkdir(parents=True)
        lengths: list[int] = []
        with h5py.File(folder / layout.EPISODES, "w", track_order=True) as file:

            def add(episode: Episode) -> None:
                _write_episode(file.create_group(f"episode_{len(lengths)}"), len(lengths), episode, spaces)
                lengths.append(len(episode.reward))

            yield add
        megabytes = round((folder / layout.EPISODES).stat().st_size / 1e6, 1)
        counts = {"total_episodes": len(lengths), "total_steps": sum(lengths), "dataset_size": megabytes}
        (folder / layout.METADATA).write_text(json.dumps(_metadata(path, spaces) | counts | dict(description)))
        folder.parent.replace(path)


def _metadata(path: Path, spaces: Spaces) -> dict[str, object]:
    from minari.serialization import serialize_space

    name = re.sub(r"[^-\w]", "_", path.name)
    return {
        "dataset_id": name if re.search(r"-v\d+$", name) else f"{name}-v0",
        "minari_version": _MINARI_VERSION,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "observation_space": serialize_space(layout.gymnasium_space(specs.without_masks(spaces.observation.leaves))),
        "action_space": serialize_space(layout.gymnasium_space(spaces.action.leaves)),
    }


def _write_episode(group: Any, number: int, episode: Episode, spaces: Spaces) -> None:
    terminations = episode.discount == 0
    truncations = np.zeros_like(terminations)
    truncations[-1] = not terminations[-1]
    rewards = episode.reward.astype(float)
    leaves, observation = specs.without_masks((spaces.observation.leaves, episode.observation))
    arrays = {
        "observations": jax.tree.map(Leaf.restore, leaves, observation),
        "actions": Space(spaces.action.leaves).decode(episode.action),
        "rewards": rewards,
        "terminations": terminations,
        "truncations": truncations,
        "infos": {specs.MASK: episode.observation[specs.MASK]} if spaces.has_masks else {},
    }
    _write_nest(group, arrays)
    group.attrs.update(id=number, total_steps=len(rewards), rewards_sum=rewards.sum())


def _write_nest(group: Any, nest: Nest) -> None:
    children = nest if isinstance(nest, dict) else {f"_index_{index}": child for index, child in enumerate(nest)}
    for key, child in children.items():
        if "/" in str(key):
            raise UsageError(f"Minari's files cannot hold the key {key!r}.\nRename it in a wrapper, without the slash.")
        if isinstance(child, dict | tuple):
            _write_nest(group.create_group(str(key)), child)
        else:
            is_image = child.dtype == np.uint8 and child.ndim > 2
            group.create_dataset(str(key), data=child, compression="gzip" if is_image else None)
