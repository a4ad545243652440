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
from acmekit.envs.results import scalar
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
    if not are_arrays or specs.in_words(achieved.spec()) != specs.in_words(desired.spec()):
        raise UsageError(
            f"hindsight puts an {ACHIEVED_GOAL} in place of a {DESIRED_GOAL}, but they are not arrays of one kind: "
            f"{achieved!s:.80} and {desired!s:.80}.\nGive both the same space."
        )
    copies = [layers for original in batch.originals for layers in copies_of(original)]
    return [EnvironmentGoal(batch, index, copies[index % len(copies)], desired) for index in range(batch.size)]


def _method(layers: list[Any], name: str) -> Callable[..., Any] | None:
    """The outermost layer's method of this name. Gymnasium's wrappers do not pass such calls on."""
    return next((getattr(layer, name) for layer in layers if hasattr(layer, name)), None)


class EnvironmentGoal:
    """The `Goal` of one environment in a batch.

    Without a `compute_terminated`, a goal counts as reached where a step earns what standing on that goal does.
    That is taken to end an episode, until a real step reaches its goal and the episode goes on.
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

    def latest_info(self, is_last: bool) -> Mapping[str, Any]:
        """A copy of the info of the step just taken."""
        return dict(self._batch.step_info(self._index, is_last))

    def decode(self, goals: np.ndarray) -> np.ndarray:
        """Goals, `[time, ...]`, in the environment's own dtype and numbering."""
        return np.asarray(self._leaf.decode(goals))

    def reward(self, achieved: np.ndarray, desired: np.ndarray, info: Mapping[str, Any]) -> float:
        """What a step earns."""
        return float(scalar(self._compute_reward(achieved, desired, info), "compute_reward()"))

    def terminates(self, achieved: np.ndarray, desired: np.ndarray, info: Mapping[str, Any], reward: float) -> bool:
        """Whether a step that earns this reward terminates its episode."""
        if self._compute_terminated:
            return bool(np.any(self._compute_terminated(achieved, desired, info)))
        return self._ends_at_goal and reward == self.reward(desired, desired, info)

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
        is_reached = self.terminates(achieved, desired, info, computed)
        if not self._compute_terminated:
            is_reached |= bool(np.any(info.get("is_success", False)))
            self._ends_at_goal &= terminated or not is_reached
        return terminated and is_reached
