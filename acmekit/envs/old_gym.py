"""Gym's old interface beneath wrappers and inside vectors, whose `reset` and `step` take only the new one."""

import functools
import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
from packaging.version import Version

from acmekit.envs import results
from acmekit.envs.spaces import Space
from acmekit.envs.wrappers import StandIn, is_asynchronous, layers
from acmekit.errors import RunError, UsageError, one_line
from acmekit.trees import Nest

_METHODS = ("reset", "step")
_FIRST_NEW_GYM = Version("0.26")


def modernise(environment: object) -> None:
    """Adapts each of the user's methods that a library's wrapper calls, since no signature shows an old `step`.

    What the user's own wrapper calls is left alone, as that wrapper may be written for the old form.
    """
    for outer, inner in itertools.pairwise(layers(environment)):
        methods = [name for name in _METHODS if _is_new(outer, name) and not _is_new(inner, name)]
        if methods and vars(outer).get("env") is inner and not isinstance(inner, StandIn):
            outer.env = _Modernised(inner, methods)


def modernise_copies(vector: gymnasium.vector.VectorEnv) -> None:
    """Adapts the environments of a vector, if they run in this process."""
    innermost = vector.unwrapped
    copies: list[Any] = getattr(innermost, "envs", [])
    for index, copy in enumerate(copies):
        modernise(copy)
        methods = [name for name in _METHODS if _is_new(innermost, name) and not _is_new(copy, name)]
        if methods and not isinstance(copy, _Modernised):
            copies[index] = _Modernised(copy, methods)


def refuse_in_other_processes(vector: gymnasium.vector.VectorEnv, error: Exception) -> None:
    """Raises a `RunError` if an asynchronous vector has failed as it does on the old form, which is out of reach."""
    signs = ("reset() got an unexpected keyword argument", "values to unpack")
    if is_asynchronous(vector) and any(sign in str(error) for sign in signs):
        raise RunError(
            f"an environment inside the AsyncVectorEnv failed: {one_line(error)}\n"
            "If it has Gym's old interface, use a SyncVectorEnv, or return one environment and add --num-envs."
        ) from error


def _is_new(layer: object, name: str) -> bool:
    """Whether this method was written in a library that has the new form, and so both gives and expects that."""
    module = getattr(getattr(type(layer), name, None), "__module__", None) or ""
    library = module.partition(".")[0]
    if library == "gym":
        return Version(getattr(sys.modules.get("gym"), "__version__", "0")) >= _FIRST_NEW_GYM
    return library in ("gymnasium", "ale_py")


class _Modernised(StandIn):
    """Stands for an environment, with the named methods in the new form."""

    def __init__(self, env: Any, methods: Sequence[str]) -> None:
        super().__init__(env)
        if "reset" in methods:
            vars(self)["reset"] = functools.partial(_reset, env, _observation_space(env))
        if "step" in methods:
            vars(self)["step"] = functools.partial(_step, env)


def _observation_space(environment: Any) -> Space | None:
    """None for a space that no agent could see, which a wrapper above turns into another."""
    try:
        return Space.of(environment.observation_space)
    except (UsageError, AttributeError):
        return None


def _reset(
    environment: Any, space: Space | None, *, seed: int | None = None, **keywords: object
) -> tuple[Nest, Mapping[Any, Any]]:
    if keywords.get("options") is None and not results.reset_takes(environment, "options"):
        keywords.pop("options", None)
    observation, info = results.reset(environment, seed, space, **keywords)
    return observation, dict(results.as_mapping(info))


def _step(environment: Any, action: Nest) -> tuple[Nest, float, bool, bool, Mapping[Any, Any]]:
    observation, reward, terminated, truncated, info = results.five_parts(environment.step(action))
    return observation, reward, terminated, truncated, dict(results.as_mapping(info))
