"""Reads a data set, and refuses one that is damaged or does not fit."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import jax
import numpy as np

from acmekit import specs
from acmekit.data import layout, missions, storage
from acmekit.data.episodes import Episode, checked
from acmekit.envs import Space
from acmekit.errors import RunError, UsageError, one_line
from acmekit.system.logs import warn_once
from acmekit.trees import Nest, named_leaves

_log = logging.getLogger(__name__)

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
            # Older data sets leave their spaces to the environment that they name.
            described = {key: self._metadata.get(f"{key}_space") for key in ("observation", "action")}
            self._described = {key: deserialize_space(text) for key, text in described.items() if text}
        if min(self.num_episodes, self.num_steps) < 1:
            raise UsageError(f"the data set {self.path} is empty.\nRecord some episodes.")

    @contextlib.contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except RunError as error:
            cause = str(error).splitlines()[0].replace("the environment's", "its")
            raise UsageError(f"the data set {self.path} is damaged in {what}: {cause}\n{_WAY_OUT}") from error
        except Exception as error:  # HDF5, JSON and Minari's own asserts each have their kinds.
            raise UsageError(
                f"the data set {self.path} is truncated or damaged in {what} ({one_line(error)}).\n{_WAY_OUT}"
            ) from error

    def _stored_spaces(self, spec: specs.EnvironmentSpec) -> dict[str, gymnasium.Space]:
        """The spaces of the observations and the actions in the files, without the text that no agent sees."""
        assumed = {key: Space.of(nest, key == "action") for key, nest in _spaces_of(spec).items()}
        stored = {key: layout.gymnasium_space(space.leaves) for key, space in assumed.items()} | self._described
        kept = [missions.KEY] if self._has_missions(spec) else []
        return stored | {"observation": _without_text(stored["observation"], kept)}

    def _has_missions(self, spec: specs.EnvironmentSpec) -> bool:
        return missions.are_needed(self._described.get("observation"), specs.without_masks(spec.observations))

    def _spaces(self, spec: specs.EnvironmentSpec) -> dict[str, Space]:
        """Those spaces, as they are once they have been read."""
        spaces: dict[str, Any] = self._stored_spaces(spec)
        if self._has_missions(spec):
            spaces["observation"] = {**spaces["observation"], missions.KEY: missions.space()}
        try:
            return {key: Space.of(each, key == "action") for key, each in spaces.items()}
        except UsageError as error:
            cause = str(error).splitlines()[0].replace("the environment's", "its")
            raise UsageError(f"the data set {self.path} cannot be used: {cause}") from None

    def check(self, spec: specs.EnvironmentSpec) -> None:
        """Refuses a data set that was made for other spaces, or whose last episode cannot be read."""
        wanted = _spaces_of(spec)
        own = {key: space.spec() for key, space in self._spaces(spec).items()}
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
        spaces, stored_spaces = self._spaces(spec), self._stored_spaces(spec)
        with self._reading(layout.METADATA):
            all_stored = storage.episodes(self._folder, self._metadata.get("data_format", "hdf5"), numbers)
        for number in numbers:
            with self._reading(f"its file of episodes, when asked for episode {number:,}"):
                stored = next(all_stored)
            with self._reading(f"episode {number:,}"):
                for key, space in stored_spaces.items():
                    stored[f"{key}s"] = storage.values_of(space, stored[f"{key}s"])
                if self._has_missions(spec):
                    stored["observations"][missions.KEY] = missions.as_numbers(stored["observations"][missions.KEY])
                episode = checked(_as_agents_see(stored, spaces, spec), spec)
            yield episode


def _spaces_of(spec: specs.EnvironmentSpec) -> dict[str, Nest]:
    return {"observation": specs.without_masks(spec.observations), "action": spec.actions}


def _without_text(space: gymnasium.Space, but: Sequence[str] = ()) -> gymnasium.Space:
    if not isinstance(space, gymnasium.spaces.Dict):
        return space
    kept = {key: child for key, child in space.items() if key in but or not isinstance(child, gymnasium.spaces.Text)}
    return gymnasium.spaces.Dict({key: _without_text(child) for key, child in kept.items()})


def _as_agents_see(stored: Mapping[str, Any], spaces: Mapping[str, Space], spec: specs.EnvironmentSpec) -> Episode:
    steps = len(stored["rewards"])
    observation = spaces["observation"].encode(stored["observations"], (steps + 1,))
    observation = _in_structure(observation, specs.without_masks(spec.observations))
    if specs.is_masked(spec.observations):
        shape = (steps + 1, *spec.observations[specs.MASK].shape)
        legal = stored.get(specs.MASK)
        if legal is None:
            warn_once(_log, "the data set's infos have no %s, so every action counts as legal in it", specs.MASK)
            legal = np.ones(shape)
        observation = {specs.MASK: (np.reshape(legal, shape) != 0).astype(np.int8), specs.UNMASKED: observation}
    action = _in_structure(spaces["action"].encode(stored["actions"], (steps,), "action"), spec.actions)
    reward = np.asarray(stored["rewards"], np.float32).reshape(steps)
    discount = np.logical_not(stored["terminations"]).astype(np.float32).reshape(steps)
    return Episode(observation, action, reward, discount)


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
