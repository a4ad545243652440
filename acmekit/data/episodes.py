"""Whole episodes, and their way into replay."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from acmekit import specs
from acmekit.adders import BatchAdder
from acmekit.errors import RunError
from acmekit.system.logs import warn_once
from acmekit.trees import named_leaves
from acmekit.types import BatchStep, Nest, row

_log = logging.getLogger(__name__)

# Episodes are given to an adder side by side, as a step of many costs little more than a step of one.
_MOST_SIDE_BY_SIDE = 256
_MOST_BYTES = 2**26


class Episode(NamedTuple):
    """One episode as agents see it. Every leaf is `[time, ...]`, and there is one more observation than steps."""

    observation: Nest
    action: Nest
    reward: np.ndarray
    discount: np.ndarray
    """0 on termination. A time limit leaves it at 1."""


def checked(episode: Episode, spec: specs.EnvironmentSpec) -> Episode:
    """The episode, with its actions inside a Box's bounds. Raises `RunError` for one that no agent can learn from."""
    for name, leaf in named_leaves(episode).items():
        if not np.isfinite(leaf).all():
            raise RunError(f"its {name} is not finite in float32.")
    kind = specs.action_kind(spec.actions)
    if kind == "Box":
        clipped = episode.action.clip(*specs.bounds(spec.actions))
        if not np.allclose(clipped, episode.action):
            warn_once(_log, "the data set has actions outside their space; they are clipped to its bounds")
        return episode._replace(action=clipped)
    legal = episode.observation.get(specs.MASK) if isinstance(episode.observation, dict) else None
    if legal is not None and kind in ("Discrete", "MultiDiscrete"):
        sizes = np.ravel(spec.actions.num_values)
        entries = episode.action.reshape(-1, len(sizes)) + sizes.cumsum() - sizes
        illegal_steps, _ = np.nonzero(np.take_along_axis(legal[:-1], entries, axis=1) == 0)
        if len(illegal_steps):
            raise RunError(f"its action at step {illegal_steps[0]:,} is one that its {specs.MASK} forbids.")
    return episode


def play_into(adder: BatchAdder, episodes: Iterable[Episode], extras_spec: Nest = ()) -> None:
    """Has an adder turn episodes into its items, as if an actor had played them. Any extras are zeros."""
    for group in _groups(episodes):
        joined = jax.tree.map(lambda *leaves: np.concatenate(leaves), *group)
        lengths = np.array([len(episode.reward) for episode in group])
        first_steps = lengths.cumsum() - lengths
        first_observations = first_steps + np.arange(len(group))
        extras = specs.zeros(extras_spec, len(group))
        adder.add_first_batch(row(joined.observation, first_observations), np.ones(len(group), bool))
        for time in range(lengths.max()):
            place = np.minimum(time, lengths - 1)
            action, reward, discount = row(joined[1:], first_steps + place)
            observation = row(joined.observation, first_observations + place + 1)
            adder.add_batch(
                action, BatchStep(observation, reward, discount, time == lengths - 1, time < lengths), extras
            )
    adder.reset()


def _groups(episodes: Iterable[Episode]) -> Iterator[Sequence[Episode]]:
    """Episodes in groups that would not be large even if all were as long as the longest."""
    group: list[Episode] = []
    largest = 0
    for episode in episodes:
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(episode))
        if group and (len(group) == _MOST_SIDE_BY_SIDE or (len(group) + 1) * max(largest, size) > _MOST_BYTES):
            yield group
            group, largest = [], 0
        group.append(episode)
        largest = max(largest, size)
    if group:
        yield group
