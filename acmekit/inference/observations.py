"""Turns the observations that a user gives a loaded policy into what its agent sees."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from acmekit.envs import Spaces
from acmekit.errors import RunError, UsageError
from acmekit.specs import without_masks
from acmekit.types import Nest, stack

_FORMS = "Give a list of observations, or one whose arrays have a leading axis."


def encode_one(spaces: Spaces, observation: Nest, action_mask: Nest) -> Nest:
    """One observation, with its mask if the run took one."""
    try:
        return spaces.encode_observation(spaces.beside_masks(observation, action_mask))
    except RunError as error:
        cause = str(error).splitlines()[0]
        raise UsageError(f"{cause}\nGive one observation, as the environment does; `batch` takes several.") from None


def encode_batch(spaces: Spaces, observations: Nest, action_masks: Nest) -> tuple[Nest, int]:
    """A batch of observations with a leading axis, and its size."""
    is_list = _is_list(spaces, observations)
    size = len(observations) if is_list else _leading_size(observations)
    if not size:
        raise UsageError(f"the batch has no rows.\n{_FORMS}")
    try:
        if not (is_list or spaces.agents or spaces.has_masks):
            return spaces.observation.encode(observations, (size,)), size
        masks = [None] * size if action_masks is None else _split(action_masks, isinstance(action_masks, list))
        if len(masks) != size:
            raise UsageError(f"action_mask has {len(masks):,} rows, but the batch has {size:,}.")
        rows = zip(rows_of(spaces, observations), masks, strict=True)
        return stack([spaces.encode_observation(spaces.beside_masks(*each)) for each in rows]), size
    except (RunError, IndexError) as error:
        raise UsageError(f"as a batch of {size:,}, {str(error).splitlines()[0]}\n{_FORMS}") from None


def rows_of(spaces: Spaces, observations: Nest) -> list[Nest]:
    """Each observation of a batch."""
    return _split(observations, _is_list(spaces, observations))


def for_each_row(values: npt.ArrayLike, size: int, name: str) -> np.ndarray:
    """One value for each row, from as many or from one for all."""
    try:
        return np.broadcast_to(np.asarray(values, float).ravel(), size)
    except (TypeError, ValueError):
        raise UsageError(f"{name} must have one number for each of {size:,} rows, but it is {values!r:.80}.") from None


def _is_list(spaces: Spaces, observations: Nest) -> bool:
    """Whether these are separate observations. A tuple is the stacked form of a Tuple space."""
    is_tuple_space = isinstance(without_masks(spaces.observation.leaves), tuple)
    return isinstance(observations, list) or (isinstance(observations, tuple) and not is_tuple_space)


def _split(batch: Nest, is_list: bool) -> list[Nest]:
    return list(batch) if is_list else [_row(batch, index) for index in range(_leading_size(batch))]


def _row(batch: Any, index: int) -> Nest:
    if isinstance(batch, Mapping):
        return {key: _row(child, index) for key, child in batch.items()}
    return tuple(_row(child, index) for child in batch) if isinstance(batch, tuple) else batch[index]


def _leading_size(batch: Any) -> int:
    while isinstance(batch, Mapping | tuple) and batch:
        batch = next(iter(batch.values() if isinstance(batch, Mapping) else batch))
    return len(batch) if np.ndim(batch) else 0
