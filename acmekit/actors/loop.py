"""Steps a batch of environments with an actor, and reports the episodes that end."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import dm_env
import jax
import numpy as np

from acmekit.errors import RunError
from acmekit.trees import named_leaves
from acmekit.types import BatchStep, Nest, row, stack


class OnePerEnvironment:
    """The batched methods, for plain Acme actors."""

    def __init__(self, actors: Sequence[Any]) -> None:
        self._actors = actors
        self._running = np.zeros(len(actors), bool)
        self._actions: list[Nest] = [None] * len(actors)

    def observe_first_batch(self, observation: Nest, first: np.ndarray) -> None:
        for index in np.flatnonzero(first):
            self._actors[index].observe_first(dm_env.restart(row(observation, index)))
        self._running |= first

    def select_action_batch(self, observation: Nest) -> Nest:
        for index in np.flatnonzero(self._running):  # The others are resetting, and ignore their action.
            self._actions[index] = self._actors[index].select_action(row(observation, index))
        return stack(self._actions)

    def observe_batch(self, action: Nest, step: BatchStep) -> None:
        for index in np.flatnonzero(step.valid):
            self._actors[index].observe(self._actions[index], next_timestep=step.timestep(index))
        self._running &= ~step.last

    def update(self) -> None:
        for actor in self._actors:
            actor.update()


class EnvironmentLoop:
    """Runs an actor with batched methods. `where` names the moment in error messages, as in "at step 12"."""

    def __init__(self, environments: Any, actor: Any, where: Callable[[], str] = lambda: "") -> None:
        self.environments, self.actor = environments, actor
        self._where = where
        self._observation: Nest = None
        self.lengths = np.zeros(environments.size, int)
        """The steps so far of each environment's episode."""
        self._returns = np.zeros((environments.size, *environments.spaces.environment_spec().rewards.shape))

    def restart(self) -> None:
        """Abandons the running episodes."""
        self._observation = None

    def step(self) -> tuple[int, dict[int, dict[str, float]]]:
        """Returns the number of real steps taken, and the metrics of the episodes that ended, by environment."""
        if self._observation is None:
            self._begin(self._checked(self.environments.reset), np.ones(self.environments.size, bool))
        self.actor.update()
        action = self.actor.select_action_batch(self._observation)
        self._require_finite("the policy's", {"action": action})
        step, observation, first = self._checked(self.environments.step, action)
        self._require_finite("the environment's", step)
        self.actor.observe_batch(action, step)
        self._returns += step.reward
        self.lengths += step.valid
        ended = {i: self.episode(i, self.environments.final_info(i)) for i in step.last.nonzero()[0].tolist()}
        self._observation = observation
        if np.count_nonzero(first):
            self._begin(observation, first)
        return int(np.count_nonzero(step.valid)), ended

    def _begin(self, observation: Nest, first: np.ndarray) -> None:
        self._require_finite("the environment's", {"observation": observation})
        self._observation, self._returns[first], self.lengths[first] = observation, 0.0, 0
        self.actor.observe_first_batch(observation, first)

    def episode(self, index: int, info: Any = None) -> dict[str, float]:
        """The metrics of one environment's episode so far, with the scalars of `info`."""
        metrics = {str(key): float(value) for key, value in (info or {}).items() if _is_scalar(value)}
        agents = self.environments.spaces.agents
        metrics |= {f"return/{agent}": float(self._returns[index, slot]) for slot, agent in enumerate(agents)}
        return metrics | {
            "episode_return": float(self._returns[index].mean()),
            "episode_length": int(self.lengths[index]),
        }

    def _checked(self, call: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return call(*arguments)
        except RunError as error:
            raise RunError(f"{self._where()} {error}".strip()) from None

    def _require_finite(self, whose: str, nest: Nest) -> None:
        floats = (leaf for leaf in jax.tree_util.tree_leaves(nest) if leaf.dtype.kind == "f")
        if all(np.count_nonzero(np.isfinite(leaf)) == leaf.size for leaf in floats):  # Faster than `.all()`.
            return
        name, leaf = next((name, leaf) for name, leaf in named_leaves(nest).items() if not np.isfinite(leaf).all())
        value = "NaN" if np.isnan(leaf).any() else "infinite"
        raise RunError(f"{self._where()} {whose} {name} is {value}.\nEvery value must be finite in float32.".strip())


def _is_scalar(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return not value.ndim and value.dtype.kind in "biuf"
    return isinstance(value, numbers.Real | np.bool_)
