"""Frames from environments that were built without a thought of video."""

import inspect
from typing import Any

import dm_env
import numpy as np

from acmekit.envs.wrappers import layers

RGB = "rgb_array"


def frame_of(environment: Any) -> np.ndarray | None:
    """An RGB frame of shape `[height, width, 3]`, or None when the environment offers none."""
    physics = getattr(environment, "physics", None) if isinstance(environment, dm_env.Environment) else None
    if hasattr(physics, "render") and not hasattr(environment, "render"):
        return environment.physics.render(camera_id=0)
    if not hasattr(environment, "render"):
        return None
    innermost = layers(environment)[-1]
    mode = inspect.signature(innermost.render).parameters.get("mode")
    if mode and not getattr(innermost, "render_mode", None):  # Gym's old form.
        return _as_frame(environment.render(mode=RGB))
    if getattr(innermost, "render_mode", "") is None and RGB in innermost.metadata.get("render_modes", ()):
        _ask_for_frames(environment)
    if getattr(innermost, "render_mode", RGB) != RGB:
        return None
    return _as_frame(environment.render())


def _ask_for_frames(environment: object) -> None:
    """Sets the render mode wherever a copy of it is kept. PettingZoo's games keep one in a simulator inside them."""
    holders = layers(environment)
    holders.append(getattr(holders[-1], "env", None))
    for holder in holders:
        if getattr(holder, "__dict__", {}).get("render_mode", "") is None:
            holder.render_mode = RGB
    if getattr(holders[-2], "render_mode", RGB) is None:  # It is a class attribute.
        holders[-2].render_mode = RGB


def _as_frame(frame: Any) -> np.ndarray | None:
    return np.asarray(frame) if np.ndim(frame) >= 2 else None
