"""Goal environments, which can say what a step would have earned had the goal been another."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from acmekit import specs
from acmekit.envs.batch import EnvironmentBatch
from acmekit.envs.inspection.layers import copies_of
from acmekit.envs.leaves import Leaf
from acmekit.errors import UsageError
from acmekit.specs import ACHIEVED_GOAL, DESIRED_GOAL
from acmekit.system.notices import warn_once

_log = logging.getLogger(__name__)

_WAY_OUT = "Use a goal environment, or leave out --hindsight."


def goals_of(batch: EnvironmentBatch) -> list["EnvironmentGoal"]:
    """The goal of each of a batch's environments. Raises `UsageError` unless they are goal environments."""
    leaves = specs.without_masks(batch.spaces.observation.leaves)
    keys = list(leaves) if isinstance(leaves, dict) else []
    if ACHIEVED_GOAL not in keys or DESIRED_GOAL not in keys:
        found = f"has the keys {', '.join(map(str, keys))}" if keys else "is no Dict"
        raise UsageError(
            f"hindsight needs observations with an {ACHIEVED_GOAL} and a {DESIRED_GOAL}, but this environment's "
            f"observation {found}.\n{_WAY_OUT}"
        )
    achieved, desired = leaves[ACHIEVED_GOAL], leaves[DESIRED_GOAL]
    are_arrays = isinstance(achieved, Leaf) and isinstance(desired, Leaf)
    if not (are_arrays and _are_alike(achieved, desired)):
        raise UsageError(
            f"hindsight puts an {ACHIEVED_GOAL} in place of a {DESIRED_GOAL}, but they are not arrays of one kind: "
            f"{achieved!s:.80} and {desired!s:.80}.\nGive both the same space."
        )
    copies = [layers for original in batch.originals for layers in copies_of(original)]
    return [EnvironmentGoal(batch, index, copies[index % len(copies)], desired) for index in range(batch.size)]


def _are_alike(achieved: Leaf, desired: Leaf) -> bool:
    """Whether a value of one means the same in the other. Amounts may have other bounds, but categories may not."""
    has_same_start = achieved.kind == "Box" or np.array_equal(achieved.low, desired.low)
    return has_same_start and specs.in_words(achieved.spec()) == specs.in_words(desired.spec())


class _OneStep:
    """Calls a goal environment's method for one step: as it is or, if that fails, as a batch of one."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method
        self._takes_batches = False

    def __call__(self, achieved: np.ndarray, desired: np.ndarray, info: Mapping[str, Any]) -> float:
        if self._takes_batches:
            return float(np.asarray(self._method(achieved[None], desired[None], np.array([info]))).item())
        try:
            return float(np.asarray(self._method(achieved, desired, info)).item())
        except (LookupError, TypeError, ValueError) as error:
            self._takes_batches = True  # Stable-Baselines3 passes nothing else, so some methods take nothing else.
            try:
                return self(achieved, desired, info)
            except (LookupError, TypeError, ValueError):
                raise error from None


def _method(layers: list[Any], name: str) -> _OneStep | None:
    """The outermost layer's method of this name. Gymnasium's wrappers do not pass such calls on."""
    return next((_OneStep(getattr(layer, name)) for layer in layers if hasattr(layer, name)), None)


class EnvironmentGoal:
    """The `Goal` of one environment in a batch.

    Without a `compute_terminated`, a step reaches a goal if it earns what standing on that goal would, and more than
    any real step that missed. Reaching a goal terminates, unless a real episode has been seen to go on after that.
    """

    def __init__(self, batch: EnvironmentBatch, index: int, layers: list[Any], leaf: Leaf) -> None:
        compute_reward = _method(layers, "compute_reward")
        if compute_reward is None:
            raise UsageError(
                "hindsight needs the environment's compute_reward(achieved_goal, desired_goal, info), but "
                f"{type(layers[-1]).__name__} has none in this process.\n{_WAY_OUT}"
            )
        self._compute_reward = compute_reward
        self._compute_terminated = _method(layers, "compute_terminated")
        self._batch = batch
        self._index = index
        self._leaf = leaf
        self._ends_at_goal = True
        self._best_miss = -math.inf
        """The most that a real step has earned without reaching its goal."""

    def latest_info(self, is_last: bool) -> Mapping[str, Any]:
        """A copy of the info of the step just taken."""
        return dict(self._batch.step_info(self._index, is_last))

    def decode(self, goals: np.ndarray) -> np.ndarray:
        """Goals, `[time, ...]`, in the environment's own dtype and numbering."""
        return self._leaf.restore(goals)

    def reward(self, achieved: np.ndarray, desired: np.ndarray, info: Mapping[str, Any]) -> float:
        """What a step earns."""
        return self._compute_reward(achieved, desired, info)

    def terminates(self, achieved: np.ndarray, desired: np.ndarray, info: Mapping[str, Any], reward: float) -> bool:
        """Whether a step that earns this reward terminates its episode."""
        if self._compute_terminated:
            return bool(self._compute_terminated(achieved, desired, info))
        return self._ends_at_goal and self._is_reached(achieved, desired, info, reward)

    def _is_reached(self, achieved: np.ndarray, desired: np.ndarray, info: Mapping[str, Any], reward: float) -> bool:
        if np.array_equal(achieved, desired):
            return True
        # A penalty that ignores the goal, as for a bump, is what standing on the goal would earn too.
        return reward > self._best_miss and reward == self.reward(desired, desired, info)

    def explains(
        self, achieved: np.ndarray, desired: np.ndarray, info: Mapping[str, Any], reward: float, terminated: bool
    ) -> bool:
        """Takes note of a real step, and says whether it terminated on account of its goal."""
        computed = self.reward(achieved, desired, info)
        if not math.isclose(computed, reward, rel_tol=1e-3, abs_tol=1e-4):
            warn_once(
                _log,
                "a step's reward differs from what compute_reward gives for it, so relabelled steps are paid otherwise "
                "than real ones; a wrapper that changes rewards or goals needs a compute_reward of its own",
            )
        if self._compute_terminated:
            return terminated and self.terminates(achieved, desired, info, computed)
        is_reached = bool(np.any(info.get("is_success", self._is_reached(achieved, desired, info, computed))))
        if not is_reached:
            self._best_miss = max(self._best_miss, computed)
        elif not terminated and (self._best_miss > -math.inf or "is_success" in info):
            self._ends_at_goal = False
        return terminated and is_reached
