"""CartPole without its velocities, which only a policy with memory can balance."""

from typing import Any

import gymnasium
from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv


def _positions(space: gymnasium.Space) -> gymnasium.spaces.Box:
    """CartPole observes position, velocity, angle and angular velocity, so every second value is kept."""
    assert isinstance(space, gymnasium.spaces.Box)
    return gymnasium.spaces.Box(space.low[::2], space.high[::2])


def make(**arguments: Any) -> gymnasium.Env:
    """One CartPole that shows only the cart's position and the pole's angle. The arguments are CartPole's own."""
    full = CartPoleEnv(**arguments)
    space = _positions(full.observation_space)
    return gymnasium.wrappers.TransformObservation(full, lambda observation: observation[::2].copy(), space)


def make_vector(**arguments: Any) -> gymnasium.vector.VectorEnv:
    """The same task as a vector environment, which `gymnasium.make_vec` builds."""
    full = CartPoleVectorEnv(**arguments)
    single = _positions(full.single_observation_space)
    batched = gymnasium.vector.utils.batch_space(single, full.num_envs)
    return gymnasium.wrappers.vector.TransformObservation(
        full, lambda observations: observations[:, ::2].copy(), batched, single
    )
