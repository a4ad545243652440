"""Offline training, in which the learner reads tables that were filled once, and nobody acts."""

from acmekit.runs import status
from acmekit.training import pacing
from acmekit.training.trainer import Trainer

_POLL_SECONDS = 0.002


class FixedExperience:
    """Experience that is all there from the start. An update is due until the run has had all of them."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def state(self) -> pacing.State:
        """How learning stands."""
        if self._trainer.counters.has_all_steps:
            return pacing.State(has_all_steps=True)
        return pacing.State(is_update_due=True, has_data=self._trainer.learner.has_data())

    def wait(self, state: pacing.State) -> None:
        """Waits a moment for the learner's data."""
        self._trainer.phases.enter(status.WAITING)
        self._trainer.learner.has_data(_POLL_SECONDS)

    def act(self) -> None:
        """Nothing: there is no actor."""

    def note_update(self) -> None:
        """Nothing: no ratio is kept."""

    def discard(self, state: pacing.State) -> None:
        """Nothing: no insert waits."""
