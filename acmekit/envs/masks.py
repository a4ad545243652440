"""Action masks that an environment gives apart from its observation: in `info`, or from `action_masks()`."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from acmekit.envs.inspection.layers import layers
from acmekit.envs.leaves import real_array
from acmekit.errors import RunError, one_line
from acmekit.specs import MASK, UNMASKED
from acmekit.system.notices import warn_once
from acmekit.trees import Nest

_log = logging.getLogger(__name__)

METHOD = "action_masks"
"""The name that sb3-contrib gives the method."""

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
    if mask is None or mask.size != size or (mask < 0).any():
        raise RunError(
            f"the environment's action mask is {given!r:.80}.\n"
            f"It must have {size} entries, one for each action: 1 where that is legal, and 0 where it is not."
        )
    return (mask.reshape(size) != 0).astype(np.int8)


def beside(observation: Nest, given: object, leaves: Nest) -> Nest:
    """An observation with the given mask beside it, as a value of the masked space that has these leaves."""
    return {MASK: as_mask(given, *leaves[MASK].shape), UNMASKED: observation}


def ask(method: Callable[[], Any]) -> Any:
    """What a method gives when it is first asked for a mask. One that fails gets a warning, and gives None."""
    try:
        return method()
    except Exception as error:
        warn_once(_log, "the environment's action_masks() failed, so no mask is obeyed: %s", one_line(error))
        return None


def warn_of_missing() -> None:
    """Warns that an environment whose masks are obeyed gave none where an action had to be chosen."""
    warn_once(
        _log,
        "the environment gave no action mask with an observation, so every action counts as legal there. "
        "Give one from reset() and from every step().",
    )


def is_usable(given: object, size: int | None) -> bool:
    """Whether this is a mask of `size` actions. One that does not fit gets a warning."""
    if given is None or size is None:
        return False
    try:
        as_mask(given, size)
    except RunError as error:
        warn_once(_log, "%s Until then it is ignored.", str(error).replace("\n", " "))
        return False
    return True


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
            "need a new run, and `obeys_action_masks = True` on a builder that has its own policy or loss.",
            suspects[0],
        )


def _near(names: Iterable[object]) -> list[str]:
    public = [name for name in names if isinstance(name, str) and not name.startswith("_")]
    return [name for name in public if name.lower() in ("mask", "masks") or _NEAR_NAME.search(name.lower())]
