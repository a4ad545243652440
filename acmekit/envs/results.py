"""What `reset` and `step` return, checked, and brought from Gym's old forms into Gymnasium's."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import gymnasium
import numpy as np

from acmekit.envs.leaves import Leaf, real_array
from acmekit.envs.spaces import Space
from acmekit.envs.wrappers import layers
from acmekit.errors import RunError
from acmekit.trees import Nest

STEP_RESULT = "observation, reward, terminated, truncated, info"
_PLAIN_NUMBER = (float, int, np.floating)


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
    if isinstance(value, _PLAIN_NUMBER):
        try:
            return np.float32(value)
        except OverflowError:
            raise RunError(
                f"the environment's {name} is a whole number too large for any float.\nScale it down, or clip it."
            ) from None
    array = real_array(value)
    if array is None or array.size != 1:
        raise RunError(
            f"the environment's {name} is {value!r:.80}, but it must be one number.\n"
            "Return a float from every step, such as 0.0."
        )
    return np.float32(array.item())


def flag(value: object, name: str) -> bool:
    """`terminated` or `truncated` as a bool. Text or a dictionary would count as true, and end every episode."""
    if value is False or value is True:
        return value
    if value is None or (isinstance(value, Mapping) and not value):
        return False
    array = real_array(value)
    if array is None or array.size != 1:
        raise RunError(f"the environment's {name} is {value!r:.80}, but it must be True or False.")
    return bool(array.item())


def as_mapping(info: object) -> Mapping[Any, Any]:
    """An info, or an empty one in place of something that has no names to log it under."""
    return info if type(info) is dict or isinstance(info, Mapping) else {}


def reset(environment: Any, seed: int | None, space: Space | None, **arguments: object) -> tuple[Nest, object]:
    """Resets a Gymnasium or Gym environment, and returns the observation and the info.

    Args:
        environment: The environment.
        seed: The seed of this and the following episodes, or None to carry on.
        space: Its observation space, which tells an observation that is a pair from an observation with its info.
        **arguments: Further keywords for its `reset`.
    """
    innermost = getattr(environment, "unwrapped", environment)
    if seed is not None and isinstance(innermost, gymnasium.Env):
        gymnasium.Env.reset(innermost, seed=seed)  # Seeds `np_random`, for one that does not pass the seed on.
    if reset_takes(environment, "seed"):
        arguments["seed"] = seed
    elif seed is not None and callable(getattr(environment, "seed", None)):
        environment.seed(seed)
    result = environment.reset(**arguments)
    if not isinstance(result, tuple | list) or len(result) != 2:
        return result, {}
    observation, info = result
    if space is None:
        return observation, info
    is_plainly_info = isinstance(info, Mapping) and isinstance(space.leaves, Leaf | dict)
    if is_plainly_info or space.fits(observation) or not space.fits(result):
        return observation, info
    return result, {}


class Resets:
    """An environment's resets, of which the next can be looked at before it is due.

    Looking therefore costs no episode of an environment that counts them, or that has a generator of its own.

    Args:
        call: `(seed)`. Resets the environment, and returns the observation and the info.
    """

    def __init__(self, call: Callable[[int | None], Sequence[Any]]) -> None:
        self._call = call
        self._early: Future[Sequence[Any]] | None = None

    def peek(self, seed: int | None) -> Sequence[Any]:
        """Resets now. The next `take` gives the same result, or raises the same error."""
        self._early = Future()
        try:
            self._early.set_result(self._call(seed))
        except (Exception, SystemExit) as error:
            self._early.set_exception(error)
        return self._early.result()

    def take(self, seed: int | None) -> Sequence[Any]:
        """The result of the reset that `peek` has made, or else of a new one."""
        early = self._early
        self._early = None
        return early.result() if early else self._call(seed)

    def forget(self) -> None:
        """Drops what `peek` has seen."""
        self._early = None


def reset_takes(environment: object, keyword: str) -> bool:
    """Whether `reset` takes this keyword. Gym's wrappers pass on any, so the first layer that does not decides."""
    for layer in layers(environment):
        names, passes_on = _reset_signature(layer.__class__)
        if keyword in names or not passes_on:
            return keyword in names
    return True


@functools.cache
def _reset_signature(cls: Any) -> tuple[tuple[str, ...], bool]:
    """The names of the parameters of a class's `reset`, and whether it takes any keyword."""
    if not hasattr(cls, "reset"):  # A wrapper that forwards every attribute.
        return (), True
    parameters = inspect.signature(cls.reset).parameters
    return tuple(parameters), any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def five_parts(result: object) -> Sequence[Any]:
    """The result of `step` as Gymnasium gives it. Gym gave one flag, and noted a time limit in the info."""
    if type(result) is tuple and len(result) == 5:
        return result
    if isinstance(result, tuple | list) and len(result) == 4:
        observation, reward, done, info = result
        is_done = flag(done, "done")
        truncated = is_done and bool(as_mapping(info).get("TimeLimit.truncated"))
        return observation, reward, is_done and not truncated, truncated, info
    return returned(result, "step", STEP_RESULT)
