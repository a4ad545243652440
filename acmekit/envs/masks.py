"""Action masks that an environment gives apart from its observation: in `info`, or from `action_masks()`."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from acmekit.envs.leaves import real_array
from acmekit.envs.wrappers import layers
from acmekit.errors import RunError, UsageError, one_line
from acmekit.specs import MASK, UNMASKED
from acmekit.system.logs import warn_once
from acmekit.trees import Nest

_log = logging.getLogger(__name__)

METHOD = "action_masks"
"""The name that sb3-contrib gives the method."""

_LOOKS = 2
_NEAR_NAME = re.compile(
    r"(actions?|(\b|_)acts?|moves?)_?mask|mask_?act(ion)?s?(\b|_)"
    r"|(legal|valid|avail(able)?|allowed)_?(act(ion)?s?|moves?|mask)(\b|_)"
)


def method_of(environment: object) -> Callable[[], object] | None:
    """The outermost `action_masks` method of an environment and its wrappers."""
    for layer in layers(environment):
        if callable(method := getattr(layer, METHOD, None)):
            return method
    return None


def as_mask(given: object, size: int) -> np.ndarray:
    """A mask as `size` flags. Those of several choices may come side by side or apart. With None, all are legal."""
    if given is None:
        return np.ones(size, np.int8)
    mask = real_array(given)
    if mask is None and isinstance(given, tuple | list):  # Choices of different sizes.
        mask = real_array([flag for part in given for flag in np.ravel(part)])
    if mask is None or mask.size != size or not (mask >= 0).all():
        raise RunError(
            f"the environment's action mask is {given!r:.80}.\n"
            f"It must have {size} entries, one for each action: 1 where that is legal, and 0 where it is not."
        )
    return (mask.reshape(size) != 0).astype(np.int8)


def beside(observation: Nest, given: object, leaves: Nest) -> Nest:
    """An observation with the given mask beside it, as a value of the masked space that has these leaves."""
    return {MASK: as_mask(given, *leaves[MASK].shape), UNMASKED: observation}


def ask(method: Callable[[], Any]) -> Any:
    """What a method gives when it is first asked for a mask, before the run starts."""
    try:
        return method()
    except Exception as error:
        raise UsageError(
            f"the environment's action_masks() failed after a reset: {one_line(error)}\n"
            "It must give a mask wherever an action is to be chosen."
        ) from error


def is_offered(given: object, size: int | None) -> bool:
    """Whether a mask is given where there are `size` actions to mask. Refuses one that does not fit."""
    if given is None or size is None:
        return False
    try:
        as_mask(given, size)
    except RunError as error:
        raise UsageError(str(error)) from None
    return True


def missing(where: str = "with this observation") -> RunError:
    """The error for an environment that gives masks only now and then. `where` says where one was missing."""
    return RunError(
        f"the environment gives action masks, but gave none {where}.\n"
        "Give one from every reset() and from every step() that does not terminate: all ones, if every action is legal."
    )


class MaskWatch:
    """Follows an environment whose masks are not obeyed.

    Attributes:
        refuses_late_masks: Whether the agent would have obeyed them, had the first reset given one.
        looks_left: How many more observations are searched for anything like a mask: the first two.
    """

    def __init__(self) -> None:
        self.refuses_late_masks = False
        self.looks_left = _LOOKS
        self._has_seen_mask = False

    def see(self, has_mask: bool) -> bool:
        """Takes in whether an observation came with a mask, and returns whether to call `warn_of_ignored`."""
        is_new = has_mask and not self._has_seen_mask
        if is_new and self.refuses_late_masks and self.looks_left < _LOOKS:
            raise missing("at its first reset")
        self._has_seen_mask |= has_mask
        should_look = is_new or self.looks_left > 0
        self.looks_left = max(0, self.looks_left - 1)
        return should_look


def warn_of_ignored(environment: object, leaves: Nest, has_choices: bool, info: object) -> None:
    """Warns of whatever looks like an action mask, if the observation space with these leaves has none.

    Without choices to mask, a name such as "mask" means something else.
    """
    keys = leaves if isinstance(leaves, dict) else {}
    if MASK in keys or not (has_choices or (isinstance(info, Mapping) and MASK in info)):
        return
    suspects = [f"the {key} in the environment's observation" for key in _near(keys)]
    if isinstance(info, Mapping):
        suspects += [f"the {key} in the environment's info" for key in _near(info)]
    for layer in layers(environment):
        suspects += [f"the environment's {name}" for name in _near(dir(layer)) if name not in ("mask", "masks")]
    if suspects:
        warn_once(
            _log,
            "%s is ignored, so illegal actions may be taken. A mask is obeyed as `action_mask` in a Dict observation, "
            "as `action_mask` in the info of both reset() and step(), or from an `action_masks()` method. The last two "
            "need a new run, and a builder with `obeys_action_masks = True`.",
            suspects[0],
        )


def _near(names: Iterable[object]) -> list[str]:
    public = [name for name in names if isinstance(name, str) and not name.startswith("_")]
    return [name for name in public if name.lower() in ("mask", "masks") or _NEAR_NAME.search(name.lower())]
