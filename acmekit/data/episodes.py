"""Whole episodes, and how an adder writes them to replay."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from acmekit import specs
from acmekit.adders import BatchAdder
from acmekit.types import BatchStep, Nest, row

# Episodes are given to an adder in batches, as a step of many costs little more than a step of one.
_MAX_BATCH_SIZE = 256
_MAX_BATCH_BYTES = 2**26


class Episode(NamedTuple):
    """One episode as agents see it. Every leaf is `[time, ...]`, and there is one more observation than steps."""

    observation: Nest
    action: Nest
    reward: np.ndarray
    discount: np.ndarray
    """0 on termination. A time limit leaves it at 1."""


def play_into(adder: BatchAdder, episodes: Iterable[Episode], extras_spec: Nest = ()) -> None:
    """Has an adder turn episodes into its items, as if an actor had played them.

    Args:
        adder: Writes to the table that is to be filled.
        episodes: As `DataSet.episodes` gives them.
        extras_spec: The extras that the table's items have. They are written as zeros.
    """
    for batch in _batches(episodes):
        joined = jax.tree.map(lambda *leaves: np.concatenate(leaves), *batch)
        lengths = np.array([len(episode.reward) for episode in batch])
        first_steps = lengths.cumsum() - lengths
        first_observations = first_steps + np.arange(len(batch))
        extras = specs.zeros(extras_spec, len(batch))
        adder.add_first_batch(row(joined.observation, first_observations), np.ones(len(batch), bool))
        for time in range(lengths.max()):
            offsets = np.minimum(time, lengths - 1)  # An episode that has ended repeats its last step, as inactive.
            action, reward, discount = row(joined[1:], first_steps + offsets)
            observation = row(joined.observation, first_observations + offsets + 1)
            is_last, is_active = time == lengths - 1, time < lengths
            adder.add_batch(action, BatchStep(observation, reward, discount, is_last, is_active), extras)
    adder.reset()


def _batches(episodes: Iterable[Episode]) -> Iterator[Sequence[Episode]]:
    """Episodes in batches that would stay small even if all were padded to the length of the longest."""
    batch: list[Episode] = []
    largest = 0
    for episode in episodes:
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(episode))
        padded_bytes = (len(batch) + 1) * max(largest, size)
        if batch and (len(batch) == _MAX_BATCH_SIZE or padded_bytes > _MAX_BATCH_BYTES):
            yield batch
            batch, largest = [], 0
        batch.append(episode)
        largest = max(largest, size)
    if batch:
        yield batch
