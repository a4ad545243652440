"""Whole episodes, and their way into replay."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from acmekit import specs
from acmekit.adders import BatchAdder
from acmekit.types import BatchStep, Nest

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


def play_into(adder: BatchAdder, episodes: Iterable[Episode], extras_spec: Nest = ()) -> None:
    """Has an adder turn episodes into its items, as if an actor had played them. Any extras are zeros."""
    for group in _groups(episodes):
        joined = jax.tree.map(lambda *leaves: np.concatenate(leaves), *group)
        lengths = np.array([len(episode.reward) for episode in group])
        first_steps = lengths.cumsum() - lengths
        first_observations = first_steps + np.arange(len(group))
        extras = specs.zeros(extras_spec, len(group))
        adder.add_first_batch(_rows(joined.observation, first_observations), np.ones(len(group), bool))
        for time in range(lengths.max()):
            place = np.minimum(time, lengths - 1)
            action, reward, discount = _rows(joined[1:], first_steps + place)
            observation = _rows(joined.observation, first_observations + place + 1)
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


def _rows(nest: Nest, rows: np.ndarray) -> Nest:
    return jax.tree.map(lambda leaf: leaf[rows], nest)
