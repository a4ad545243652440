"""A learner around another."""

from collections.abc import Sequence
from typing import Any

import acme

from acmekit.types import Nest


class LearnerWrapper(acme.Learner):
    """Passes everything on to `learner`. Override `step`, and `save` and `restore` if you add state."""

    def __init__(self, learner: Any) -> None:
        self.learner = learner

    def step(self) -> None:
        self.learner.step()

    def get_variables(self, names: Sequence[str]) -> list[Nest]:
        return self.learner.get_variables(names)

    def save(self) -> Nest:
        return self.learner.save()

    def restore(self, state: Nest) -> None:
        self.learner.restore(state)

    @property
    def updates(self) -> int | None:
        return getattr(self.learner, "updates", None)

    @property
    def longest_period(self) -> int:
        return getattr(self.learner, "longest_period", 1)
