"""Several environments stepped together, each restarted when its episode ends."""

import abc
import contextlib
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from acmekit import references
from acmekit.envs.adapters import Environment
from acmekit.envs.catalogue import NamedEnvironment, adapt
from acmekit.envs.spaces import Space, Spaces
from acmekit.errors import AcmekitError, FactoryError, UsageError, one_line
from acmekit.types import BatchStep, Nest, row, stack

_BUILT: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class EnvironmentBatch(abc.ABC):
    spaces: Spaces
    size: int

    @abc.abstractmethod
    def reset(self) -> Nest:
        """Starts an episode in every environment, and returns the observations."""

    @abc.abstractmethod
    def step(self, actions: Nest) -> tuple[BatchStep, Nest, np.ndarray]:
        """Returns the step, the observations to act on next, and which of those begin an episode."""

    @abc.abstractmethod
    def final_info(self, index: int) -> Mapping[str, Any]:
        """The last info of the episode that has just ended in this environment."""

    @abc.abstractmethod
    def render(self) -> np.ndarray | None:
        """An RGB frame of the first environment, where it offers one."""

    @abc.abstractmethod
    def close(self) -> None: ...


def make_batch(factory: Callable[..., Any], seeds: Sequence[int], with_state: bool = False) -> EnvironmentBatch:
    """One environment for each seed. A Gymnasium vector environment is a whole batch, whatever its size."""

    def build(seed: int) -> Any:
        try:
            return _require_new(_call(factory, seed))
        except AcmekitError:
            raise
        except Exception as error:
            raise FactoryError(f"the environment factory failed: {one_line(error)}") from error

    native = factory.native_vector(len(seeds)) if isinstance(factory, NamedEnvironment) else None
    first = build(seeds[0]) if native is None else native
    is_whole = isinstance(first, gymnasium.vector.VectorEnv)
    return batch_of([first] if is_whole else [first, *map(build, seeds[1:])], seeds, with_state)


def batch_of(built: list[Any], seeds: Sequence[int], with_state: bool = False) -> EnvironmentBatch:
    if isinstance(built[0], gymnasium.vector.VectorEnv):
        return _Vector(built[0], seeds[0])
    adapted = list(map(adapt, built, seeds))
    return _Copies(adapted if with_state else [environment.without_state() for environment in adapted])


def _require_new(environment: Any) -> Any:
    """An evaluation would reset a shared environment in the middle of a training episode."""
    inner = getattr(environment, "unwrapped", environment)
    if id(inner) in _BUILT:
        raise UsageError("the environment factory returned the same object twice.\nBuild a new one on every call.")
    with contextlib.suppress(TypeError):  # Whatever cannot be referenced weakly is no environment; `adapt` says so.
        _BUILT[id(inner)] = inner
    return environment


def _call(factory: Callable[..., Any], seed: int) -> Any:
    """An optional parameter with another name, as in `Maze(size=5)`, is not the place for the seed."""
    if not references.accepts(factory):
        return factory(seed) if references.accepts(factory, seed) else factory(seed=seed)
    return factory(seed=seed) if "seed" in inspect.signature(factory).parameters else factory()


class _Copies(EnvironmentBatch):
    def __init__(self, environments: list[Environment]) -> None:
        self.spaces, self.size = environments[0].spaces, len(environments)
        self._environments = environments
        self._infos: dict[int, Mapping[str, Any]] = {}
        self._valid = np.ones(self.size, bool)

    def reset(self) -> Nest:
        return stack([environment.reset().observation for environment in self._environments])

    def step(self, actions: Nest) -> tuple[BatchStep, Nest, np.ndarray]:
        rows = actions if isinstance(actions, np.ndarray) else [row(actions, index) for index in range(self.size)]
        steps = [environment.step(action) for environment, action in zip(self._environments, rows, strict=True)]
        kinds, rewards, discounts, observations = zip(*steps, strict=True)
        last = np.array([kind.last() for kind in kinds])
        step = BatchStep(stack(list(observations)), np.array(rewards), np.array(discounts), last, self._valid)
        if not np.count_nonzero(last):
            return step, step.observation, last
        following = list(observations)
        for index in np.flatnonzero(last):
            self._infos[index] = dict(self._environments[index].info or {})
            following[index] = self._environments[index].reset().observation
        return step, stack(following), last

    def final_info(self, index: int) -> Mapping[str, Any]:
        return self._infos[index]

    def render(self) -> np.ndarray | None:
        return self._environments[0].render()

    def close(self) -> None:
        for environment in self._environments:
            environment.close()


class _Vector(EnvironmentBatch):
    def __init__(self, vector: gymnasium.vector.VectorEnv, seed: int) -> None:
        action = Space.of(vector.single_action_space, is_action=True)
        self.spaces, self.size = Spaces(Space.of(vector.single_observation_space), action), vector.num_envs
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
        seed, self._seed = self._seed, None
        self._resetting = np.zeros(self.size, bool)
        return self.spaces.observation.encode(self._vector.reset(seed=seed)[0], (self.size,))

    def step(self, actions: Nest) -> tuple[BatchStep, Nest, np.ndarray]:
        raw, reward, terminated, truncated, self._info = self._vector.step(self.spaces.action.decode(actions))
        observation = final = self.spaces.observation.encode(raw, (self.size,))
        valid = ~self._resetting
        last = np.logical_or(terminated, truncated) & valid
        if not self._same_step:
            first, self._resetting = self._resetting, last
        elif (first := last).any():
            encode = self.spaces.observation.encode
            final = stack([encode(self._info["final_obs"][i]) if last[i] else row(final, i) for i in range(self.size)])
        discount = np.logical_not(terminated).astype(np.float32)
        return BatchStep(final, np.array(reward, np.float32), discount, last, valid), observation, first

    def final_info(self, index: int) -> Mapping[str, Any]:
        info = self._info.get("final_info", self._info)
        present = np.ones(self.size, bool)
        return {
            key: value[index]
            for key, value in info.items()
            if isinstance(value, np.ndarray) and not key.startswith("_") and info.get(f"_{key}", present)[index]
        }

    def render(self) -> np.ndarray | None:
        frames: Any = self._vector.render() if self._vector.render_mode == "rgb_array" else None
        return None if frames is None else frames[0]

    def close(self) -> None:
        self._vector.close()
