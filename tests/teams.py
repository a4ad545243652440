import numpy as np
import pettingzoo
from gymnasium import spaces


class Leavers(pettingzoo.ParallelEnv):
    """Four steps to a time limit. `walker_0` dies in the first, and `walker_1` meets its own limit in the second."""

    state_space = spaces.Box(0, 9, (1,))

    def __init__(self):
        self.possible_agents = ["walker_0", "walker_1", "walker_2", "chooser"]
        self._random = np.random.default_rng(0)

    def observation_space(self, agent):
        masked = spaces.Dict(x=spaces.Box(-9, 9, (3,)), action_mask=spaces.MultiBinary(3))
        return masked if agent == "chooser" else spaces.Box(-9, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(3, start=5) if agent == "chooser" else spaces.Box(2, 3, (2,))

    def state(self):
        return np.float32([self._time])

    def _observe(self):
        chooser = {"x": self._random.normal(size=3), "action_mask": np.int8([1, 0, 1])}
        return {agent: chooser if agent == "chooser" else self._random.normal(size=2) for agent in self.agents}

    def reset(self, seed=None, options=None):
        self.agents, self._time = list(self.possible_agents), 0
        return self._observe(), {}

    def step(self, actions):
        assert set(actions) == set(self.agents) and actions["chooser"] in (5, 7)
        assert all(self.action_space(agent).contains(action) for agent, action in actions.items())
        self._time += 1
        terminated = {agent: agent == "walker_0" for agent in self.agents}
        truncated = {agent: self._time == (2 if agent == "walker_1" else 4) for agent in self.agents}
        result = self._observe(), dict.fromkeys(self.agents, 1.0), terminated, truncated, {}
        self.agents = [agent for agent in self.agents if not (terminated[agent] or truncated[agent])]
        return result
