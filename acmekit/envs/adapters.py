"""One Gymnasium or dm_env environment, as the dm_env environment that agents see."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import dm_env
import gymnasium
import numpy as np
import pettingzoo

from acmekit.envs.spaces import Space, Spaces
from acmekit.errors import RunError
from acmekit.trees import Nest

_log = logging.getLogger(__name__)
_WARNED: set[str] = set()

STEP_RESULT = "observation, reward, terminated, truncated, info"

SupportedEnvironment: TypeAlias = gymnasium.Env | dm_env.Environment | pettingzoo.ParallelEnv
"""The kinds of environment that have an adapter."""


class Environment(dm_env.Environment):
    """A dm_env environment that wraps one of any supported kind, and converts its values to and from agents' arrays.

    Attributes:
        original: The wrapped environment.
        spaces: Its observation and action spaces, which do the conversion.
        info: Its latest info dictionary.
        next_seed: The seed of the next episode. After that episode the environment carries its own random state on.
    """

    def __init__(self, original: SupportedEnvironment, spaces: Spaces, seed: int | None = None) -> None:
        self.original = original
        self.spaces = spaces
        self.info: Mapping[str, object] = {}
        self.next_seed = seed
        self._spec = spaces.environment_spec()
        self._running = False

    def reset(self) -> dm_env.TimeStep:
        """Starts an episode and returns its first time step."""
        seed = self.next_seed
        self.next_seed = None
        self._running = True
        return dm_env.restart(self._reset(seed))

    def step(self, action: Nest) -> dm_env.TimeStep:
        """Takes the action. When no episode is under way, this ignores the action and starts one, as dm_env asks."""
        if not self._running:
            return self.reset()
        observation, reward, discount, last = self._step(action)
        self._running = not last
        step_type = dm_env.StepType.LAST if last else dm_env.StepType.MID
        return dm_env.TimeStep(step_type, reward, discount, observation)

    def _reset(self, seed: int | None) -> Nest:
        """Resets the original and returns the first observation."""
        raise NotImplementedError

    def _step(self, action: Nest) -> tuple[Nest, np.float32 | np.ndarray, np.float32 | np.ndarray, bool]:
        """Steps the original and returns the observation, the reward, the discount and whether the episode is over."""
        raise NotImplementedError

    def _warn_once(self, message: str) -> None:
        if message not in _WARNED:
            _WARNED.add(message)
            _log.warning(message)

    def _warn_of_action_mask(self, info: object) -> None:
        if isinstance(info, Mapping) and "action_mask" in info:
            self._warn_once("the action_mask in the environment's info is ignored; put it in a Dict observation")

    def without_state(self) -> "Environment":
        """Stops observing a multi-agent environment's global state, which saves computing it. Returns `self`."""
        return self

    def render(self) -> np.ndarray | None:
        """An RGB frame of shape `[height, width, 3]`, or None when the environment offers none."""
        if hasattr(self.original, "physics"):
            return self.original.physics.render(camera_id=0)
        inner = getattr(self.original, "unwrapped", self.original)
        if getattr(inner, "render_mode", "") is None and "rgb_array" in inner.metadata.get("render_modes", ()):
            inner.render_mode = "rgb_array"  # Whoever built it for training had no reason to ask for frames.
        gives_frames = getattr(inner, "render_mode", "rgb_array") == "rgb_array"
        if not (gives_frames and hasattr(self.original, "render")):
            return None
        frame = self.original.render()
        return None if frame is None else np.asarray(frame)

    def observation_spec(self) -> Nest:
        """The specs of an observation, as agents see it."""
        return self._spec.observations

    def action_spec(self) -> Nest:
        """The specs of an action, as agents give it."""
        return self._spec.actions

    def reward_spec(self) -> Nest:
        """The spec of a reward: one float32, or one for each agent where there are several."""
        return self._spec.rewards

    def discount_spec(self) -> Nest:
        """The spec of a discount, which has the shape of a reward and lies between 0 and 1."""
        return self._spec.discounts

    def close(self) -> None:
        """Closes the wrapped environment."""
        self.original.close()


class GymnasiumEnvironment(Environment):
    """The adapter for a Gymnasium environment. Termination gives a discount of 0, and truncation leaves it at 1."""

    original: gymnasium.Env

    def __init__(self, original: gymnasium.Env, seed: int | None) -> None:
        spaces = Spaces(Space.of(original.observation_space), Space.of(original.action_space, is_action=True))
        super().__init__(original, spaces, seed)

    def _reset(self, seed: int | None) -> Nest:
        observation, self.info = returned(self.original.reset(seed=seed), "reset", "observation, info")
        self._warn_of_action_mask(self.info)
        return self.spaces.observation.encode(observation)

    def _step(self, action: Nest) -> tuple[Nest, np.float32, np.float32, bool]:
        result = self.original.step(self.spaces.action.decode(action))
        observation, reward, terminated, truncated, self.info = returned(result, "step", STEP_RESULT)
        discount = np.float32(not terminated)
        return self.spaces.observation.encode(observation), scalar(reward), discount, bool(terminated or truncated)


class DmEnvironment(Environment):
    """The adapter for a dm_env environment. It takes no seed, since dm_env seeds an environment when it is built."""

    original: dm_env.Environment

    def __init__(self, original: dm_env.Environment) -> None:
        spaces = Spaces(Space.of(original.observation_spec()), Space.of(original.action_spec(), is_action=True))
        super().__init__(original, spaces)

    def _reset(self, seed: int | None) -> Nest:
        return self.spaces.observation.encode(self.original.reset().observation)

    def _step(self, action: Nest) -> tuple[Nest, np.float32, np.float32, bool]:
        step = self.original.step(self.spaces.action.decode(action))
        observation = self.spaces.observation.encode(step.observation)
        return observation, scalar(step.reward), scalar(step.discount, "discount"), bool(step.last())


def returned(result: object, method: str, expected: str) -> Sequence[Any]:
    """The result of an environment's method, checked to have the right number of parts.

    Args:
        result: What the method returned.
        method: The method's name, for the error message.
        expected: The names of the parts, separated by commas.
    """
    if not isinstance(result, tuple | list) or len(result) != expected.count(",") + 1:
        raise RunError(f"the environment's {method}() must return ({expected}), but it returned {result!r:.80}.")
    return result


def scalar(value: object, name: str = "reward") -> np.float32:
    """A number, or an array that holds one number, as a float32. `name` is what an error message calls it."""
    try:
        if isinstance(value, float):
            return np.float32(value)
        return np.float32(np.asarray(value, float).item())
    except (TypeError, ValueError):
        raise RunError(f"the environment's {name} is {value!r:.80}, but it must be one number.") from None
