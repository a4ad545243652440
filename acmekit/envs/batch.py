"""Several environments stepped together, each restarted when its episode ends."""

import abc
import contextlib
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import gymnasium
import numpy as np

from acmekit import references
from acmekit.envs.adapters import Environment
from acmekit.envs.catalogue import NamedEnvironment, adapt
from acmekit.envs.spaces import Space, Spaces
from acmekit.errors import AcmekitError, FactoryError, UsageError, one_line
from acmekit.types import BatchStep, Nest, row, stack

T = TypeVar("T")

# Every living environment that a factory has returned, by its id.
_BUILT: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


class EnvironmentBatch(abc.ABC):
    """Several environments that step together. Each restarts by itself when its episode ends.

    Attributes:
        spaces: The spaces of one environment.
        size: The number of environments, which is the leading axis of every array that goes in or comes out.
    """

    spaces: Spaces
    size: int

    @abc.abstractmethod
    def reset(self) -> Nest:
        """Starts an episode in every environment, and returns the observations."""

    @abc.abstractmethod
    def step(self, actions: Nest) -> tuple[BatchStep, Nest, np.ndarray]:
        """Takes one action in each environment.

        Args:
            actions: `[size, ...]`.

        Returns:
            What the actions led to; the `[size, ...]` observations to act on next, which differ from the step's own
            where an environment has restarted; and `[size]` booleans, true where those observations begin an episode.
        """

    @abc.abstractmethod
    def final_info(self, index: int) -> Mapping[str, object]:
        """The last info dictionary of the episode that has just ended in environment `index`."""

    @abc.abstractmethod
    def render(self) -> np.ndarray | None:
        """An RGB frame of the first environment, or None when it offers none."""

    @abc.abstractmethod
    def close(self) -> None:
        """Closes every environment."""


def make_batch(factory: Callable[..., object], seeds: Sequence[int], with_state: bool = False) -> EnvironmentBatch:
    """Builds a batch with one environment for each seed.

    Args:
        factory: Builds a new environment on each call. It is given the seed if it has a required parameter or one
            named `seed`. If it returns a Gymnasium vector environment, that is the whole batch, whatever its size.
        seeds: The seed of each environment.
        with_state: Whether a multi-agent environment's observations include its global state.
    """
    first: object = None
    if isinstance(factory, NamedEnvironment):
        first = factory.native_vector(len(seeds))
    if first is None:
        first = _build(factory, seeds[0])
    built = [first]
    if not isinstance(first, gymnasium.vector.VectorEnv):
        built += [_build(factory, seed) for seed in seeds[1:]]
    return batch_of(built, seeds, with_state)


def batch_of(built: Sequence[object], seeds: Sequence[int], with_state: bool = False) -> EnvironmentBatch:
    """A batch of environments that are already built: either one for each seed, or a single vector environment."""
    if isinstance(built[0], gymnasium.vector.VectorEnv):
        return _Vector(built[0], seeds[0])
    environments = [adapt(environment, seed) for environment, seed in zip(built, seeds, strict=False)]
    if not with_state:
        environments = [environment.without_state() for environment in environments]
    return _Copies(environments)


def _build(factory: Callable[..., T], seed: int) -> T:
    try:
        environment = _call_with_seed(factory, seed)
        _require_new(environment)
    except AcmekitError:
        raise
    except Exception as error:
        raise FactoryError(f"the environment factory failed: {one_line(error)}") from error
    return environment


def _require_new(environment: object) -> None:
    """Refuses an environment that is already in use: an evaluation would reset it during a training episode."""
    inner = getattr(environment, "unwrapped", environment)
    if id(inner) in _BUILT:
        raise UsageError("the environment factory returned the same object twice.\nBuild a new one on every call.")
    with contextlib.suppress(TypeError):  # Whatever cannot be referenced weakly is no environment; `adapt` says so.
        _BUILT[id(inner)] = inner


def _call_with_seed(factory: Callable[..., T], seed: int) -> T:
    has_required_parameter = not references.accepts(factory)
    if has_required_parameter and references.accepts(factory, seed):
        return factory(seed)
    if has_required_parameter or "seed" in inspect.signature(factory).parameters:
        return factory(seed=seed)
    # An optional parameter with another name, as in `Maze(size=5)`, is not the place for the seed.
    return factory()


class _Copies(EnvironmentBatch):
    """A batch of separate environments, stepped one after another."""

    def __init__(self, environments: list[Environment]) -> None:
        self.spaces = environments[0].spaces
        self.size = len(environments)
        self._environments = environments
        self._final_infos: dict[int, Mapping[str, object]] = {}
        self._valid = np.ones(self.size, bool)

    def reset(self) -> Nest:
        """Resets each environment, and stacks the observations."""
        return stack([environment.reset().observation for environment in self._environments])

    def step(self, actions: Nest) -> tuple[BatchStep, Nest, np.ndarray]:
        """Steps each environment, and at once resets those whose episode ends, so every row is valid."""
        rows = actions if isinstance(actions, np.ndarray) else [row(actions, index) for index in range(self.size)]
        timesteps = [environment.step(action) for environment, action in zip(self._environments, rows, strict=True)]
        step_types, rewards, discounts, observations = zip(*timesteps, strict=True)
        last = np.array([step_type.last() for step_type in step_types])
        step = BatchStep(stack(list(observations)), np.array(rewards), np.array(discounts), last, self._valid)
        if not np.count_nonzero(last):
            return step, step.observation, last
        next_observations = list(observations)
        for index in np.flatnonzero(last):
            environment = self._environments[index]
            self._final_infos[index] = dict(environment.info or {})
            next_observations[index] = environment.reset().observation
        return step, stack(next_observations), last

    def final_info(self, index: int) -> Mapping[str, object]:
        """The info that environment `index` held just before its latest restart."""
        return self._final_infos[index]

    def render(self) -> np.ndarray | None:
        """An RGB frame of the first environment, or None when it offers none."""
        return self._environments[0].render()

    def close(self) -> None:
        """Closes each environment."""
        for environment in self._environments:
            environment.close()


class _Vector(EnvironmentBatch):
    """A Gymnasium vector environment as a batch.

    It restarts an episode in one of two ways. With same-step autoreset, the step that ends an episode returns the next
    episode's first observation, and puts the final one in its info. With next-step autoreset, that step returns the
    final observation, and the following step ignores its action and only resets.
    """

    def __init__(self, vector: gymnasium.vector.VectorEnv, seed: int) -> None:
        action_space = Space.of(vector.single_action_space, is_action=True)
        self.spaces = Spaces(Space.of(vector.single_observation_space), action_space)
        self.size = vector.num_envs
        modes = gymnasium.vector.AutoresetMode
        mode = modes(vector.metadata.get("autoreset_mode", modes.NEXT_STEP))
        if mode is modes.DISABLED:
            raise UsageError("the vector environment does not reset itself.\nUse next-step or same-step autoreset.")
        self._vector = vector
        self._same_step = mode is modes.SAME_STEP
        self._seed: int | None = seed
        self._resetting = np.zeros(self.size, bool)
        self._info: Mapping[str, Any] = {}

    def reset(self) -> Nest:
        """Resets the vector environment, seeding it the first time only."""
        seed = self._seed
        self._seed = None
        self._resetting = np.zeros(self.size, bool)
        return self.spaces.observation.encode(self._vector.reset(seed=seed)[0], (self.size,))

    def step(self, actions: Nest) -> tuple[BatchStep, Nest, np.ndarray]:
        """Steps the vector environment. A row is marked not valid where its environment spent the step resetting."""
        raw, reward, terminated, truncated, self._info = self._vector.step(self.spaces.action.decode(actions))
        next_observation = self.spaces.observation.encode(raw, (self.size,))
        valid = ~self._resetting
        last = np.logical_or(terminated, truncated) & valid
        reached = next_observation
        if self._same_step:
            first = last
            if last.any():
                reached = self._with_final_observations(next_observation, last)
        else:
            first = self._resetting
            self._resetting = last
        discount = np.logical_not(terminated).astype(np.float32)
        return BatchStep(reached, np.array(reward, np.float32), discount, last, valid), next_observation, first

    def _with_final_observations(self, observations: Nest, last: np.ndarray) -> Nest:
        rows = []
        for index in range(self.size):
            if last[index]:
                rows.append(self.spaces.observation.encode(self._info["final_obs"][index]))
            else:
                rows.append(row(observations, index))
        return stack(rows)

    def final_info(self, index: int) -> Mapping[str, object]:
        """The entries for environment `index` in the latest step's info, which holds an array under each key."""
        info = self._info.get("final_info", self._info)
        entries = {}
        for key, values in info.items():
            if not isinstance(values, np.ndarray) or key.startswith("_"):
                continue
            mask_key = f"_{key}"  # Gymnasium's record of which environments gave this entry.
            if mask_key not in info or info[mask_key][index]:
                entries[key] = values[index]
        return entries

    def render(self) -> np.ndarray | None:
        """An RGB frame of the first environment, or None unless the vector was built to render RGB arrays."""
        if self._vector.render_mode != "rgb_array":
            return None
        frames = self._vector.render()
        return None if frames is None else np.asarray(frames[0])

    def close(self) -> None:
        """Closes the vector environment."""
        self._vector.close()
