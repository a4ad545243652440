"""CartPole without its velocities, which only a policy with memory can balance."""

from typing import Any

import gymnasium
from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv


def _positions(space: Any) -> gymnasium.spaces.Box:
    return gymnasium.spaces.Box(space.low[::2], space.high[::2])


def make(**arguments: Any) -> gymnasium.Env:
    full = CartPoleEnv(**arguments)
    return gymnasium.wrappers.TransformObservation(
        full, lambda seen: seen[::2].copy(), _positions(full.observation_space)
    )


def make_vector(**arguments: Any) -> gymnasium.vector.VectorEnv:
    full = CartPoleVectorEnv(**arguments)
    single = _positions(full.single_observation_space)
    batched = gymnasium.vector.utils.batch_space(single, full.num_envs)
    return gymnasium.wrappers.vector.TransformObservation(full, lambda seen: seen[:, ::2].copy(), batched, single)
