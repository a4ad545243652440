"""MiniGrid's missions, which a data set holds as text and an agent sees as the numbers of their words."""

import functools
import importlib.util
from typing import Any

import gymnasium
import numpy as np

from acmekit.trees import Nest

KEY = "mission"


def are_needed(stored: object, observation_spec: Nest) -> bool:
    """Whether observations of the stored space have a mission in text, where the agent's have one too."""
    has_text = isinstance(stored, gymnasium.spaces.Dict) and isinstance(stored.spaces.get(KEY), gymnasium.spaces.Text)
    is_seen = isinstance(observation_spec, dict) and KEY in observation_spec
    return has_text and is_seen and importlib.util.find_spec("minigrid") is not None


def space() -> gymnasium.Space:
    """The space of a mission as an agent sees it."""
    return _wrapper().observation_space[KEY]


def as_numbers(missions: np.ndarray) -> np.ndarray:
    """The words' numbers of each step's mission, `[steps, words]`."""
    distinct, places = np.unique(missions, return_inverse=True)
    texts = [each.decode() if isinstance(each, bytes) else each for each in distinct]
    return np.array([_wrapper().observation({KEY: text})[KEY] for text in texts])[places]


@functools.cache
def _wrapper() -> Any:
    """The wrapper that MiniGrid's tasks are given in training, around no task."""
    nothing: gymnasium.Env = gymnasium.Env()
    nothing.observation_space = gymnasium.spaces.Dict(image=gymnasium.spaces.Discrete(1))
    return importlib.import_module("minigrid.wrappers").DictObservationSpaceWrapper(nothing)
