"""The random generators that environments share, or that `reset(seed=...)` does not reach.

Those are NumPy's and Python's global ones, and the one inside each space. A space that is a class attribute belongs to
every copy of its environment, so training and evaluation each keep their own states, and swap them in.
"""

import contextlib
import contextvars
import os
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from acmekit.envs.wrappers import copies_of

_building: contextvars.ContextVar[list[int] | None] = contextvars.ContextVar("building", default=None)
"""While an environment is built: its seed, and the number of processes that it has forked."""


class RandomStreams:
    """States of the shared generators, for one batch of environments.

    Args:
        seed: Gives each generator a state of its own.
        environments: Those whose spaces count. Without any, only the global generators do.
    """

    def __init__(self, seed: int | Sequence[int], environments: Iterable[object] = ()) -> None:
        self._generators = _space_generators(environments)
        numpy_seed, python_seed, *others = np.random.SeedSequence(seed).generate_state(2 + len(self._generators))
        self._states: list[Any] = [
            np.random.RandomState(numpy_seed).get_state(),
            random.Random(int(python_seed)).getstate(),
        ]
        self._states += [type(generator)(own).state for generator, own in zip(self._generators, others, strict=True)]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """A block in which the generators draw from these states. Afterwards they go on from where they were."""
        outer = self._swap(self._states)
        try:
            yield
        finally:
            self._states = self._swap(outer)

    def install(self) -> None:
        """Has the generators draw from these states from now on."""
        self._swap(self._states)

    def _swap(self, states: list[Any]) -> list[Any]:
        before = [np.random.get_state(), random.getstate(), *(generator.state for generator in self._generators)]
        numpy_state, python_state, *others = states
        np.random.set_state(numpy_state)
        random.setstate(python_state)
        for generator, state in zip(self._generators, others, strict=True):
            generator.state = state
        return before


@contextlib.contextmanager
def building(seed: int) -> Iterator[None]:
    """A block in which this process, and each that it forks, draws from global streams of its own."""
    token = _building.set([seed, 0])
    try:
        with RandomStreams(seed).in_use():
            yield
    finally:
        _building.reset(token)


def _count_fork() -> None:
    if seed_and_forks := _building.get():
        seed_and_forks[1] += 1


def _seed_fork() -> None:
    """A forked process would otherwise repeat NumPy's stream of its parent, and take Python's from the system."""
    if seed_and_forks := _building.get():
        RandomStreams(seed_and_forks).install()
        _building.set(None)


os.register_at_fork(before=_count_fork, after_in_child=_seed_fork)


def seed_worker(seed: int, index: int, environment: gymnasium.Env) -> None:
    """Seeds every generator of the copy with this index, in its own process of an `AsyncVectorEnv`."""
    RandomStreams([seed, index + 1], [environment]).install()
    gymnasium.Env.reset(environment.unwrapped, seed=seed + index)  # For one that does not pass its seed on.


def _space_generators(environments: Iterable[object]) -> list[np.random.BitGenerator]:
    """The generator of every space that an environment, its class or a wrapper holds, each once."""
    found = {}
    for environment in environments:
        for copy in copies_of(environment):
            for layer in copy:
                for space in _spaces_in(_attributes(layer)):
                    if isinstance(space.np_random, np.random.Generator):
                        found[id(space.np_random)] = space.np_random.bit_generator
    return list(found.values())


def _attributes(layer: Any) -> list[object]:
    values: list[object] = []
    for holder in (layer, *type(layer).__mro__):
        values += getattr(holder, "__dict__", {}).values()
    for agent in getattr(layer, "possible_agents", None) or ():  # PettingZoo's spaces come from methods.
        with contextlib.suppress(Exception):
            values += [layer.observation_space(agent), layer.action_space(agent)]
    return values


def _spaces_in(values: Iterable[Any]) -> Iterator[gymnasium.Space]:
    for value in values:
        if any(cls.__name__ == "Space" and cls.__module__.startswith("gym") for cls in type(value).__mro__):
            yield value
            children = getattr(value, "spaces", ())
            yield from _spaces_in(children.values() if isinstance(children, Mapping) else children)
