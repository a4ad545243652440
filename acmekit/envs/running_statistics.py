"""The running statistics of Gymnasium's and Gym's `NormalizeObservation` and `NormalizeReward` wrappers.

A policy is only as good as its inputs, so these statistics belong with its weights.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from acmekit.envs.wrappers import copies_of, is_asynchronous
from acmekit.errors import UsageError

Statistics = list[dict[str, Any]]
"""The name, mean, variance and count of each normaliser from the outside in, in values that JSON can hold."""

OBSERVATIONS = "obs_rms"
RETURNS = "return_rms"


class Normalisers:
    """The normalisers of a batch of environments. From now on, all copies in the batch share one set of statistics."""

    def __init__(self, environments: Iterable[object]) -> None:
        copies = [normalisers_in(copy) for environment in environments for copy in copies_of(environment)]
        self._shared = [(name, getattr(wrapper, name)) for wrapper, name in copies[0]] if copies else []
        for copy in copies[1:]:
            for (wrapper, name), (shared_name, running) in zip(copy, self._shared, strict=False):
                if name == shared_name:
                    setattr(wrapper, name, running)

    def statistics(self) -> Statistics:
        """The statistics as they now are. Empty when there is no normaliser."""
        found = []
        for name, running in self._shared:
            mean, variance = np.asarray(running.mean).tolist(), np.asarray(running.var).tolist()
            found.append({"name": name, "mean": mean, "var": variance, "count": float(running.count)})
        return found

    def restore(self, statistics: Statistics) -> None:
        """Gives each normaliser the saved statistics of its kind, in order. Either side may lack some."""
        for name in (OBSERVATIONS, RETURNS):
            own = [running for own_name, running in self._shared if own_name == name]
            saved = [entry for entry in statistics if entry["name"] == name]
            for running, entry in zip(own, saved, strict=False):
                if np.size(entry["mean"]) != np.size(running.mean):
                    raise UsageError(
                        f"the run normalised {np.size(entry['mean'])} values, but this environment normalises "
                        f"{np.size(running.mean)}.\nWrap it as the run's environment was wrapped."
                    )
                running.mean = np.array(entry["mean"], running.mean.dtype)
                running.var = np.array(entry["var"], running.var.dtype)
                running.count = entry["count"]

    def freeze(self) -> None:
        """Stops the statistics from following what the environments give."""
        for _, running in self._shared:
            running.update = _ignore  # Gym's wrappers lack the `update_running_mean` switch of Gymnasium's.

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """A block in which the statistics stay as they are."""
        self.freeze()
        try:
            yield
        finally:
            for _, running in self._shared:
                vars(running).pop("update", None)


def _ignore(values: object) -> None:
    pass


def normalisers_in(copy: Sequence[object]) -> list[tuple[Any, str]]:
    """Each layer that has running statistics of its own, with the name of that attribute."""
    found = []
    for layer in copy:
        for name in (OBSERVATIONS, RETURNS):
            running = getattr(layer, "__dict__", {}).get(name)
            if all(hasattr(running, part) for part in ("mean", "var", "count")):
                found.append((layer, name))
    return found


def normalises_observations(statistics: Statistics) -> bool:
    """Whether a policy that was trained with these statistics needs them in order to act."""
    return any(entry["name"] == OBSERVATIONS for entry in statistics)


def has_normalisers_in_workers(environment: Any, names: Sequence[str] = (OBSERVATIONS, RETURNS)) -> bool:
    """Whether statistics with one of these names are kept in the processes of an `AsyncVectorEnv`."""
    if not is_asynchronous(environment):
        return False
    return any(any(environment.unwrapped.call("has_wrapper_attr", name)) for name in names)


def count_observation_normalisers(environment: object) -> int:
    """How many `NormalizeObservation` wrappers an observation passes. Refuses those in other processes."""
    if has_normalisers_in_workers(environment, [OBSERVATIONS]):
        raise UsageError(
            "the statistics of NormalizeObservation inside an AsyncVectorEnv can be neither saved nor shared with "
            "evaluation.\nPut gymnasium.wrappers.vector.NormalizeObservation around the vector instead."
        )
    return sum(name == OBSERVATIONS for _, name in normalisers_in(copies_of(environment)[0]))
