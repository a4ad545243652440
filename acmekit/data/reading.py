"""Reads a data set, and refuses one that is damaged or does not fit."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from acmekit import specs
from acmekit.data import layout
from acmekit.data.episodes import Episode
from acmekit.envs import Space
from acmekit.errors import RunError, UsageError, one_line
from acmekit.trees import Nest, named_leaves

_WAY_OUT = "Copy, download or record it again."


class DataSet:
    """A data set in Minari's format. Opening it reads only its description; nothing that it names is imported.

    Args:
        name: Its directory, or the id of one that `minari download` has fetched.

    Attributes:
        path: Its directory.
        num_episodes: The episodes that it holds.
        num_steps: Their steps in all.
    """

    def __init__(self, name: str | os.PathLike[str]) -> None:
        layout.require_minari()
        from minari.serialization import deserialize_space

        self.path = layout.locate(name)
        self._folder = self.path / layout.FOLDER if (self.path / layout.FOLDER).is_dir() else self.path
        if not (self._folder / layout.METADATA).is_file():
            cause = f"it has no {layout.FOLDER}/{layout.METADATA}" if self.path.exists() else "it does not exist"
            raise UsageError(
                f"{self.path} is no data set: {cause}.\n"
                "Give a directory that `acmekit record` or Minari wrote, or an id that `minari download` has fetched."
            )
        with self._reading(layout.METADATA):
            self._metadata = json.loads((self._folder / layout.METADATA).read_text(encoding="utf-8-sig"))
            self.num_episodes = int(self._metadata["total_episodes"])
            self.num_steps = int(self._metadata["total_steps"])
            observation, action = (
                deserialize_space(self._metadata[f"{key}_space"]) for key in ("observation", "action")
            )
        if min(self.num_episodes, self.num_steps) < 1:
            raise UsageError(f"the data set {self.path} is empty.\nRecord some episodes.")
        self._observation = Space.of(observation)
        self._action = Space.of(action, is_action=True)

    @contextlib.contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except ImportError as error:
            raise UsageError(f"the data set {self.path} is in a format that needs more: {error}") from error
        except RunError as error:
            cause = str(error).splitlines()[0].replace("the environment's", "its")
            raise UsageError(f"the data set {self.path} is damaged in {what}: {cause}\n{_WAY_OUT}") from error
        except Exception as error:  # HDF5, JSON and Minari's own asserts each have their kinds.
            raise UsageError(
                f"the data set {self.path} is truncated or damaged in {what} ({one_line(error)}).\n{_WAY_OUT}"
            ) from error

    def check(self, spec: specs.EnvironmentSpec) -> None:
        """Refuses a data set that was made for other spaces, or whose last episode cannot be read."""
        own = {"observation": self._observation.spec(), "action": self._action.spec()}
        wanted = {"observation": specs.without_masks(spec.observations), "action": spec.actions}
        found, needed = _in_words(own), _in_words(wanted)
        for name in found | needed:
            if found.get(name) != needed.get(name):
                raise UsageError(
                    f"the data set {self.path} was made for other spaces: its {name} is {found.get(name, 'absent')}, "
                    f"but the environment's is {needed.get(name, 'absent')}.\n"
                    "Use the environment, and the arguments, with which it was recorded."
                )
        list(self._read(spec, range(self.num_episodes)[-1:]))

    def episodes(self, spec: specs.EnvironmentSpec) -> Iterator[Episode]:
        """Each episode in turn, as an agent sees it in an environment of this spec. Only one is held at a time."""
        self.check(spec)
        steps = 0
        for episode in self._read(spec, range(self.num_episodes)):
            steps += len(episode.reward)
            if len(episode.reward):
                yield episode
        if steps != self.num_steps:
            raise UsageError(
                f"the data set {self.path} is truncated or damaged: its episodes have {steps:,} steps, but "
                f"{layout.METADATA} says {self.num_steps:,}.\n{_WAY_OUT}"
            )

    def _read(self, spec: specs.EnvironmentSpec, numbers: range) -> Iterator[Episode]:
        with self._reading("its file of episodes"):
            stored = iter(self._storage().get_episodes(numbers))
        for number in numbers:
            with self._reading(f"episode {number:,}"):
                episode = self._as_agents_see(next(stored), spec)
            yield episode

    def _storage(self) -> Any:
        # Not through `MinariStorage.read`, which may build the environment that the description names.
        from minari.dataset._storages import get_minari_storage

        leaves = self._observation.leaves
        if not self._metadata.get("jpeg_encoding", True):  # Minari 0.5.3 takes every image of bytes for a JPEG.
            leaves = jax.tree.map(lambda leaf: dataclasses.replace(leaf, dtype="float64"), leaves)
        spaces = layout.gymnasium_space(leaves), layout.gymnasium_space(self._action.leaves)
        return get_minari_storage(self._metadata.get("data_format", "hdf5"))(self._folder, *spaces)

    def _as_agents_see(self, stored: Mapping[str, Any], spec: specs.EnvironmentSpec) -> Episode:
        steps = len(stored["rewards"])
        observation = self._observation.encode(stored["observations"], (steps + 1,))
        observation = _in_structure(observation, specs.without_masks(spec.observations))
        if specs.is_masked(spec.observations):
            shape = (steps + 1, *spec.observations[specs.MASK].shape)
            legal = (stored.get("infos") or {}).get(specs.MASK, np.ones(shape))
            observation = {specs.MASK: (np.reshape(legal, shape) != 0).astype(np.int8), specs.UNMASKED: observation}
        action = _in_structure(self._action.encode(stored["actions"], (steps,), "action"), spec.actions)
        reward = np.asarray(stored["rewards"], np.float32).reshape(steps)
        discount = np.logical_not(stored["terminations"]).astype(np.float32).reshape(steps)
        episode = Episode(observation, action, reward, discount)
        for name, leaf in named_leaves(episode).items():
            if not np.isfinite(leaf).all():
                raise RunError(f"its {name} is not finite in float32.")
        return episode


def _in_words(spaces: Mapping[str, Nest]) -> dict[str, str]:
    """Each array's kind and shape and, for an action, its bounds, to which policies are scaled."""
    words = specs.in_words(spaces)
    for name, leaf in named_leaves({"action": spaces["action"]}).items():
        if specs.action_kind(leaf) == "Box":
            low, high = specs.bounds(leaf)
            words[name] += f" from {low} to {high}"
    return words


def _in_structure(nest: Nest, spec: Nest) -> Nest:
    """The same arrays under the spec's own keys, which may be numbers where the files have text."""
    arrays = named_leaves(nest)
    return jax.tree.structure(spec).unflatten([arrays[name] for name in named_leaves(spec)])
