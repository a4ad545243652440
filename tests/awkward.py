"""Environments with the habits of real ones. All have the same spaces, so that they share compiled programs."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Lamps(gymnasium.Env):
    """One lamp is lit at each of five steps, and naming it pays 1."""

    length = 5

    def __init__(self):
        self.observation_space, self.action_space = spaces.Box(0, 1, (4,)), spaces.Discrete(4)

    def choose(self):
        return int(self.np_random.integers(self.action_space.n))

    def look(self):
        return np.float32(np.arange(self.action_space.n) == self.lit)

    def extra(self):
        return {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.lit = 0, self.choose()
        return self.look(), self.extra()

    def step(self, action):
        reward = float(action == self.lit)
        self.time, self.lit = self.time + 1, self.choose()
        return self.look(), reward, self.time == self.length, False, self.extra()

    def unlit(self):
        """A mask that forbids the action that pays, so that any reward shows an illegal action."""
        return self.look() == 0


class MaskInInfo(Lamps):
    def extra(self):
        return {"action_mask": self.unlit()}


class MaskByMethod(Lamps):
    def action_masks(self):
        return self.unlit().tolist()
