"""A policy's weights at one moment of a run."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import acme

from acmekit.envs.running_statistics import Statistics
from acmekit.types import Counts, Nest


class RolloutRequest(NamedTuple):
    """What an on-policy learner asks: this many items in this table, from these actors together."""

    table: str
    items: int
    actors: Sequence[int] = (0,)

    def share_of(self, actor: int) -> int:
        """The items that the actor with this index is to write."""
        if actor not in self.actors:
            return 0
        return math.ceil((self.items - self.actors.index(actor)) / len(self.actors))


@dataclasses.dataclass(eq=False)
class PolicySnapshot(acme.VariableSource):
    """The policy's weights at one step of a run, as a variable source."""

    policy: Nest = None
    taken_at: Counts = dataclasses.field(default_factory=Counts)
    normalisers: Statistics = dataclasses.field(default_factory=list)
    """The statistics with which the environment's wrappers scaled what these weights saw."""
    request: RolloutRequest | None = None
    """The rollout that these weights are to make."""

    def get_variables(self, names: Sequence[str]) -> list[Nest]:
        """The policy's weights, whatever the name."""
        return [self.policy] * max(1, len(names))

    def counts(self) -> Counts:
        """The run's steps and updates when the weights were taken."""
        return self.taken_at
