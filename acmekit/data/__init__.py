"""Data sets of episodes, in the format of Farama's Minari. Reading and writing them needs the `data` extra."""

from acmekit.data.episodes import Episode, play_into
from acmekit.data.reading import DataSet

__all__ = ["DataSet", "Episode", "play_into"]
