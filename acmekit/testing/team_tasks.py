"""Tasks for two agents, who share one reward."""

from typing import Any

import numpy as np
import pettingzoo
from gymnasium import spaces

from acmekit.testing.tasks import Recall


class Relay(pettingzoo.ParallelEnv):
    """Only the speaker sees the goal, and only the mover, which hears its last word, can go there.

    In the second step the mover's distance from the goal, ±0.5, is the cost. At random it is 0.625 on average.
    """

    best, random = 0.0, -0.625

    def __init__(self) -> None:
        self.possible_agents = ["speaker", "mover"]
        self._random = np.random.default_rng()

    def observation_space(self, agent: str) -> spaces.Space[Any]:
        return spaces.Discrete(2) if agent == "speaker" else spaces.Discrete(3)

    def action_space(self, agent: str) -> spaces.Space[Any]:
        return spaces.Discrete(2) if agent == "speaker" else spaces.Box(-1.0, 1.0, (1,))

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, int], dict[str, Any]]:
        self._random = self._random if seed is None else np.random.default_rng(seed)
        self.agents, self._goal, self._has_spoken = list(self.possible_agents), int(self._random.integers(2)), False
        return {"speaker": self._goal, "mover": 2}, {}

    def step(self, actions: dict[str, Any]) -> Any:
        is_last, self._has_spoken = self._has_spoken, True
        reward = -abs(float(actions["mover"][0]) - (self._goal - 0.5)) if is_last else 0.0
        return _for_all(self, {"speaker": self._goal, "mover": actions["speaker"]}, reward, is_last)


class TeamRecall(pettingzoo.ParallelEnv):
    """Each of two agents plays its own `Recall`, and both get the mean reward."""

    best, random = Recall.best, Recall.random

    def __init__(self, length: int = 3) -> None:
        self.possible_agents = ["agent_0", "agent_1"]
        self._games = {agent: Recall(length) for agent in self.possible_agents}

    def observation_space(self, agent: str) -> spaces.Space[Any]:
        return Recall.observation_space

    def action_space(self, agent: str) -> spaces.Space[Any]:
        return Recall.action_space

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        self.agents = list(self.possible_agents)
        seeds = [None, None] if seed is None else [2 * seed, 2 * seed + 1]
        return {
            agent: self._games[agent].reset(seed=each)[0] for agent, each in zip(self.agents, seeds, strict=True)
        }, {}

    def step(self, actions: dict[str, Any]) -> Any:
        observations, rewards, ended, _, _ = zip(
            *(self._games[agent].step(actions[agent]) for agent in self.agents), strict=True
        )
        return _for_all(self, dict(zip(self.agents, observations, strict=True)), float(np.mean(rewards)), ended[0])


def _for_all(task: pettingzoo.ParallelEnv, observations: dict[str, Any], reward: float, is_last: bool) -> Any:
    agents, task.agents = task.agents, [] if is_last else task.agents
    rewards, terminated, truncated = (dict.fromkeys(agents, value) for value in (reward, is_last, False))
    return observations, rewards, terminated, truncated, {agent: {} for agent in agents}
