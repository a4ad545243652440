"""Notices observations that lie outside their space, at the cost of one comparison for many steps."""

import logging

import jax
import numpy as np

from acmekit import specs
from acmekit.system.logs import warn_once
from acmekit.trees import named_leaves
from acmekit.types import Nest

_log = logging.getLogger(__name__)

_LONGEST_CHUNK = 256
_CHUNK_BYTES = 2**20


class BoundsChecker:
    """Warns once of an observation outside its bounds. Agents are given it unchanged, so the run goes on.

    Args:
        spec: The environment's spec.
        size: The number of environments in the batch.
    """

    def __init__(self, spec: specs.EnvironmentSpec, size: int) -> None:
        self._leaves = list(named_leaves({"observation": spec.observations}).items())
        self._checked_leaves = [index for index, (_, leaf) in enumerate(self._leaves) if _can_be_exceeded(leaf)]
        self._has_absent_agents = bool(spec.rewards.shape)
        step_bytes = size * sum(int(np.prod(leaf.shape)) * leaf.dtype.itemsize for _, leaf in self._leaves)
        self._longest = max(1, min(_LONGEST_CHUNK, _CHUNK_BYTES // max(1, step_bytes)))
        self._length = 1
        """The steps in the next chunk. It doubles, so that a fault in the first steps is reported at once."""
        self._chunk: list[Nest] = []

    def add(self, observation: Nest) -> None:
        """Takes a batch of observations, which nothing changes afterwards."""
        if self._checked_leaves:
            self._chunk.append(observation)
            if len(self._chunk) >= self._length:
                self._check()

    def _check(self) -> None:
        steps = [jax.tree_util.tree_leaves(observation) for observation in self._chunk]
        self._chunk = []
        self._length = min(2 * self._length, self._longest)
        for index in self._checked_leaves:
            name, spec = self._leaves[index]
            values = np.array([leaves[index] for leaves in steps])
            outside = (values < spec.minimum) | (values > spec.maximum)
            if self._has_absent_agents:  # They are seen as zeros.
                outside &= values != 0
            if outside.any():
                position = tuple(np.argwhere(outside)[0].tolist())
                low, high = (bound[position[2:]] for bound in specs.bounds(spec))
                warn_once(
                    _log,
                    "the environment's %s holds %g, outside its space (%g to %g). Agents see the value as it is. "
                    "Widen the space, or clip the value.",
                    name.replace(f"/{specs.UNMASKED}", "") + (str(list(position[2:])) if spec.shape else ""),
                    values[position],
                    low,
                    high,
                )
                self._checked_leaves = []
                return


def _can_be_exceeded(spec: specs.Array) -> bool:
    """Whether the dtype holds values outside the spec's bounds. Categories are checked when they arrive."""
    if hasattr(spec, "num_values") or not hasattr(spec, "minimum"):
        return False
    limits = np.finfo(spec.dtype) if spec.dtype.kind == "f" else np.iinfo(spec.dtype)
    return bool(np.any(spec.minimum > limits.min) or np.any(spec.maximum < limits.max))
