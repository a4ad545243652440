"""The wrappers around an environment."""

from typing import Any

import gymnasium


def layers(environment: object) -> list[Any]:
    """An environment's wrappers from the outside in, and then the environment itself."""
    innermost = getattr(environment, "unwrapped", environment)
    found = [environment]
    while found[-1] is not innermost:
        inner = getattr(found[-1], "aec_env", None) or getattr(found[-1], "env", None)
        found.append(innermost if inner is None else inner)
    return found


def copies_of(environment: object) -> list[list[Any]]:
    """The layers of each copy that runs in this process: one environment's, or those of each in a vector."""
    outer = layers(environment)
    if isinstance(outer[-1], gymnasium.vector.SyncVectorEnv):
        return [outer + layers(copy) for copy in outer[-1].envs]
    return [outer]
