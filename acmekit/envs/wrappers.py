"""Looks through the wrappers around an environment, and into the copies inside a vector."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import gymnasium

Result = TypeVar("Result")


class StandIn:
    """Stands for an environment beneath one of its wrappers. Attributes that it lacks are the environment's."""

    env: Any

    def __init__(self, env: Any) -> None:
        vars(self)["env"] = env

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("__"):  # `copy` and `pickle` ask these of an object that has no `env` yet.
            raise AttributeError(name)
        return getattr(self.env, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.env, name, value)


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


def is_asynchronous(environment: object) -> bool:
    """Whether this is a vector whose copies run in processes of their own."""
    return isinstance(getattr(environment, "unwrapped", None), gymnasium.vector.AsyncVectorEnv)


def in_each_copy(environment: object, calls: Sequence[Callable[[Any], Result]]) -> list[Result]:
    """Gives each copy inside a vector to its own call, in the copy's process. Empty where there are no such copies.

    The calls and their results must be picklable.
    """
    innermost = layers(environment)[-1]
    if isinstance(innermost, gymnasium.vector.SyncVectorEnv):
        return [call(copy) for call, copy in zip(calls, innermost.envs, strict=True)]
    if not isinstance(innermost, gymnasium.vector.AsyncVectorEnv):
        return []
    # A worker runs nothing but its environment's attributes, and only a method is given the environment.
    innermost.set_attr("_acmekit_add_method", [functools.partial(_add_method, call) for call in calls])
    innermost.call("_acmekit_add_method")
    return list(innermost.call("_acmekit_method"))


def _add_method(call: Callable[[Any], object]) -> None:
    gymnasium.Env._acmekit_method = lambda environment: call(environment)  # type: ignore[attr-defined]
