"""Tasks for one agent. Each class gives the mean return of the best policy and of uniformly random actions."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class _Task(gymnasium.Env):
    best: float
    random: float
    length: int

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._time = 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward = self._act(action)
        self._time += 1
        return self._observe(), reward, self._time == self.length, False, {}

    def _observe(self) -> Any:
        raise NotImplementedError

    def _act(self, action: Any) -> float:
        raise NotImplementedError


class Match(_Task):
    """Five times, name the one of four symbols that is shown."""

    best, random, length = 5.0, 1.25, 5
    observation_space = action_space = spaces.Discrete(4)

    def _observe(self) -> int:
        self._symbol = int(self.np_random.integers(4))
        return self._symbol

    def _act(self, action: int) -> float:
        return float(action == self._symbol)


class Corridor(_Task):
    """Only the last step pays, and only after `length` right turns in a row; the right turn alternates."""

    best, _on_course = 1.0, True
    action_space = spaces.Discrete(2)

    def __init__(self, length: int = 6) -> None:
        self.length, self.random = length, 0.5**length
        self.observation_space = spaces.MultiDiscrete([length + 1, 2])

    def _observe(self) -> np.ndarray:
        self._on_course = self._time == 0 or self._on_course
        return np.array([self._time, self._on_course])

    def _act(self, action: int) -> float:
        self._on_course = self._on_course and action == self._time % 2
        return float(self._on_course and self._time + 1 == self.length)


class Reach(_Task):
    """Five times, give the number that is shown, from 1 to 5. Missing by d costs d/4, or 1/3 on average at random."""

    best, random, length = 0.0, -5 / 3, 5
    observation_space = spaces.Box(-1.0, 1.0, (1,))
    action_space = spaces.Box(1.0, 5.0, (1,))

    def _observe(self) -> np.ndarray:
        self._goal = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self._goal

    def _act(self, action: np.ndarray) -> float:
        return -abs(float(action[0] - (3 + 2 * self._goal[0]))) / 4


class Recall(_Task):
    """Repeat, at the last step, a sign that only the first showed. No policy without memory beats `random`."""

    best, random = 1.0, 0.0
    observation_space = spaces.Box(-1.0, 1.0, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, length: int = 4) -> None:
        self.length = length

    def _observe(self) -> np.ndarray:
        if not self._time:
            self._sign = int(self.np_random.choice([-1, 1]))
        return np.array([0 if self._time else self._sign, self._time / self.length], np.float32)

    def _act(self, action: int) -> float:
        return float((2 * action - 1) * self._sign) if self._time + 1 == self.length else 0.0
