"""One Gymnasium or dm_env environment, as the dm_env environment that agents see."""

import logging
from collections.abc import Mapping
from typing import Any

import dm_env
import gymnasium
import numpy as np

from acmekit.envs.spaces import Space, Spaces
from acmekit.errors import RunError
from acmekit.trees import Nest

_log = logging.getLogger(__name__)
_WARNED: set[str] = set()


class Environment(dm_env.Environment):
    """Wraps `original`. `info` is its latest info dictionary."""

    def __init__(self, original: Any, spaces: Spaces, seed: int | None = None) -> None:
        self.original = original
        self.spaces = spaces
        self.info: Mapping[str, Any] = {}
        self.next_seed = seed
        """Seeds the next episode, after which the environment carries its own random state on."""
        self._spec = spaces.environment_spec()
        self._running = False

    def reset(self) -> dm_env.TimeStep:
        seed, self.next_seed = self.next_seed, None
        self._running = True
        return dm_env.restart(self._reset(seed))

    def step(self, action: Nest) -> dm_env.TimeStep:
        if not self._running:
            return self.reset()
        observation, reward, discount, last = self._step(action)
        self._running = not last
        return dm_env.TimeStep(dm_env.StepType.LAST if last else dm_env.StepType.MID, reward, discount, observation)

    def _reset(self, seed: int | None) -> Nest:
        raise NotImplementedError

    def _step(self, action: Nest) -> tuple[Nest, Any, Any, bool]:
        """Returns the observation, the reward, the discount and whether the episode is over."""
        raise NotImplementedError

    def _warn_once(self, message: str) -> None:
        if message not in _WARNED:
            _WARNED.add(message)
            _log.warning(message)

    def _note_mask_in(self, info: Any) -> None:
        if isinstance(info, Mapping) and "action_mask" in info:
            self._warn_once("the action_mask in the environment's info is ignored; put it in a Dict observation")

    def without_state(self) -> "Environment":
        """Leaves a multi-agent environment's global state out of its observations, which saves computing it."""
        return self

    def render(self) -> np.ndarray | None:
        """An RGB frame, where the environment offers one."""
        if hasattr(self.original, "physics"):
            return self.original.physics.render(camera_id=0)
        inner = getattr(self.original, "unwrapped", self.original)
        if getattr(inner, "render_mode", "") is None and "rgb_array" in inner.metadata.get("render_modes", ()):
            inner.render_mode = "rgb_array"  # Whoever built it for training had no reason to ask for frames.
        is_drawn = getattr(inner, "render_mode", "rgb_array") == "rgb_array"
        return self.original.render() if is_drawn and hasattr(self.original, "render") else None

    def observation_spec(self) -> Nest:
        return self._spec.observations

    def action_spec(self) -> Nest:
        return self._spec.actions

    def reward_spec(self) -> Nest:
        return self._spec.rewards

    def discount_spec(self) -> Nest:
        return self._spec.discounts

    def close(self) -> None:
        self.original.close()


class GymnasiumEnvironment(Environment):
    def __init__(self, original: gymnasium.Env, seed: int | None) -> None:
        spaces = Spaces(Space.of(original.observation_space), Space.of(original.action_space, is_action=True))
        super().__init__(original, spaces, seed)

    def _reset(self, seed: int | None) -> Nest:
        observation, self.info = returned(self.original.reset(seed=seed), "reset", "observation, info")
        self._note_mask_in(self.info)
        return self.spaces.observation.encode(observation)

    def _step(self, action: Nest) -> tuple[Nest, Any, Any, bool]:
        result = self.original.step(self.spaces.action.decode(action))
        observation, reward, terminated, truncated, self.info = returned(result, "step", STEP_RESULT)
        discount = np.float32(not terminated)
        return self.spaces.observation.encode(observation), scalar(reward), discount, bool(terminated or truncated)


class DmEnvironment(Environment):
    def __init__(self, original: dm_env.Environment) -> None:
        spaces = Spaces(Space.of(original.observation_spec()), Space.of(original.action_spec(), is_action=True))
        super().__init__(original, spaces)

    def _reset(self, seed: int | None) -> Nest:
        return self.spaces.observation.encode(self.original.reset().observation)

    def _step(self, action: Nest) -> tuple[Nest, Any, Any, bool]:
        step = self.original.step(self.spaces.action.decode(action))
        observation = self.spaces.observation.encode(step.observation)
        return observation, scalar(step.reward), scalar(step.discount, "discount"), bool(step.last())


STEP_RESULT = "observation, reward, terminated, truncated, info"


def returned(result: Any, method: str, expected: str) -> Any:
    if not isinstance(result, tuple | list) or len(result) != expected.count(",") + 1:
        raise RunError(f"the environment's {method}() must return ({expected}), but it returned {result!r:.80}.")
    return result


def scalar(value: Any, name: str = "reward") -> np.float32:
    try:
        return np.float32(value if isinstance(value, float) else np.asarray(value, float).item())
    except (TypeError, ValueError):
        raise RunError(f"the environment's {name} is {value!r:.80}, but it must be one number.") from None
