"""Tiny tasks for one agent, on which a test can tell whether an agent learns.

Each task but `BitFlip` has `best`, the mean return of the best policy, and `random`, that of uniformly random actions.
"""

from collections.abc import Mapping
from typing import Generic, TypeVar

import gymnasium
import numpy as np
from gymnasium import spaces

Observation = TypeVar("Observation")
Action = TypeVar("Action")


class _Task(gymnasium.Env, Generic[Observation, Action]):
    """A task whose episodes terminate after exactly `length` steps."""

    best: float
    random: float
    length: int

    def reset(
        self, *, seed: int | None = None, options: Mapping[str, object] | None = None
    ) -> tuple[Observation, dict[str, object]]:
        """Starts an episode, and returns its first observation and an empty info. `options` is ignored."""
        super().reset(seed=seed)
        self._time = 0
        return self._observe(), {}

    def step(self, action: Action) -> tuple[Observation, float, bool, bool, dict[str, object]]:
        """Takes the action, and returns Gymnasium's observation, reward, terminated, truncated and info."""
        reward = self._act(action)
        self._time += 1
        terminated = self._time == self.length
        return self._observe(), reward, terminated, False, {}

    def _observe(self) -> Observation:
        """Sets up the current step and returns its observation."""
        raise NotImplementedError

    def _act(self, action: Action) -> float:
        """Applies the action and returns its reward."""
        raise NotImplementedError


class Match(_Task[int, int]):
    """A task of five steps, each of which shows one of four symbols and pays 1 for naming it."""

    best = 5.0
    random = 1.25
    length = 5
    observation_space = action_space = spaces.Discrete(4)

    def _observe(self) -> int:
        self._symbol = int(self.np_random.integers(4))
        return self._symbol

    def _act(self, action: int) -> float:
        return float(action == self._symbol)


class Corridor(_Task[np.ndarray, int]):
    """A task with a delayed reward: the last step pays 1 if all `length` actions were correct.

    The correct action alternates between 0 and 1. The agent sees the time, and whether it has been correct so far.
    """

    best = 1.0
    action_space = spaces.Discrete(2)
    _on_course = True

    def __init__(self, length: int = 6) -> None:
        self.length = length
        self.random = 0.5**length
        self.observation_space = spaces.MultiDiscrete([length + 1, 2])

    def _observe(self) -> np.ndarray:
        if self._time == 0:
            self._on_course = True
        return np.array([self._time, self._on_course])

    def _act(self, action: int) -> float:
        self._on_course = self._on_course and action == self._time % 2
        is_last = self._time + 1 == self.length
        return float(self._on_course and is_last)


class Reach(_Task[np.ndarray, np.ndarray]):
    """A task with continuous actions. Each of five steps shows a goal g from -1 to 1, and the best action is 3 + 2g.

    Missing it by d costs d/4, which is 1/3 on average for a random action.
    """

    best = 0.0
    random = -5 / 3
    length = 5
    observation_space = spaces.Box(-1.0, 1.0, (1,))
    action_space = spaces.Box(1.0, 5.0, (1,))

    def _observe(self) -> np.ndarray:
        self._goal = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self._goal

    def _act(self, action: np.ndarray) -> float:
        best_action = 3 + 2 * self._goal[0]
        return -abs(float(action[0] - best_action)) / 4


class Recall(_Task[np.ndarray, int]):
    """A task that needs memory. Only the first step shows a sign, and the last pays 1 for repeating it, or else -1.

    Action 0 stands for minus and 1 for plus. No policy without memory beats `random`.
    """

    best = 1.0
    random = 0.0
    observation_space = spaces.Box(-1.0, 1.0, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, length: int = 4) -> None:
        self.length = length

    def _observe(self) -> np.ndarray:
        shown = 0
        if self._time == 0:
            self._sign = int(self.np_random.choice([-1, 1]))
            shown = self._sign
        return np.array([shown, self._time / self.length], np.float32)

    def _act(self, action: int) -> float:
        if self._time + 1 != self.length:
            return 0.0
        answer = 2 * action - 1
        return float(answer * self._sign)


class BitFlip(gymnasium.Env):
    """A goal environment (Andrychowicz et al., 2017): flip one bit at a time, until they match a random goal.

    Each step that does not reach the goal costs 1. An episode is cut off after as many steps as there are bits, and
    its last info says whether it `is_success`.
    """

    def __init__(self, bits: int = 15) -> None:
        self.bits = bits
        self.action_space = spaces.Discrete(bits)
        self.observation_space = spaces.Dict(
            {key: spaces.MultiBinary(bits) for key in ("observation", "achieved_goal", "desired_goal")}
        )

    def reset(
        self, *, seed: int | None = None, options: Mapping[str, object] | None = None
    ) -> tuple[dict[str, np.ndarray], dict[str, object]]:
        """Draws the bits and a goal that differs from them."""
        super().reset(seed=seed)
        self._time = 0
        self._state = self._goal = self.np_random.integers(2, size=self.bits, dtype=np.int8)
        while np.array_equal(self._state, self._goal):
            self._state = self.np_random.integers(2, size=self.bits, dtype=np.int8)
        return self._observe(), {}

    def step(self, action: int) -> tuple[dict[str, np.ndarray], float, bool, bool, dict[str, object]]:
        """Flips a bit, and returns Gymnasium's observation, reward, terminated, truncated and info."""
        self._state[action] ^= 1
        self._time += 1
        reward = self.compute_reward(self._state, self._goal, {})
        terminated = self.compute_terminated(self._state, self._goal, {})
        return self._observe(), reward, terminated, self._time == self.bits, {"is_success": terminated}

    def _observe(self) -> dict[str, np.ndarray]:
        return {
            "observation": self._state.copy(),
            "achieved_goal": self._state.copy(),
            "desired_goal": self._goal.copy(),
        }

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Mapping[str, object]) -> float:
        """0 at the goal, and otherwise -1."""
        return float(np.array_equal(achieved_goal, desired_goal)) - 1

    def compute_terminated(
        self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Mapping[str, object]
    ) -> bool:
        """Whether the goal is reached."""
        return np.array_equal(achieved_goal, desired_goal)
