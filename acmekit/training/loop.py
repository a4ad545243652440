"""The training loop."""

from collections.abc import Sequence
from typing import Protocol

from acmekit.training.hooks import Hook
from acmekit.training.learner_driver import LearnerDriver
from acmekit.training.pacing import Decision, State, decide


class Experience(Protocol):
    """Where the learner's data comes from: an actor in the same process, or actors in others."""

    def state(self) -> State:
        """How acting, replay and learning now stand."""

    def act(self) -> None:
        """Steps the environments once."""

    def note_update(self) -> None:
        """Takes note that the learner has taken a dataset element."""

    def discard(self, state: State) -> None:
        """Throws away samples of the blocked tables."""

    def wait(self, state: State) -> None:
        """Waits a moment for whatever is awaited."""


def train(experience: Experience, learner: LearnerDriver, hooks: Sequence[Hook]) -> None:
    """Trains until the run has all its steps, and the updates that they call for. A hook may raise to end it.

    The hooks come after each turn. So a launch always gets somewhere, however short its time limit, and a builder
    that is refused at its first write leaves no checkpoint.
    """
    while True:
        state = experience.state()
        decision = decide(state)
        if decision is Decision.ACT:
            experience.act()
        elif decision is Decision.LEARN:
            learner.step()
            experience.note_update()
        elif decision is Decision.WAIT:
            experience.wait(state)
        elif decision is Decision.DISCARD:
            experience.discard(state)
        else:
            return
        for hook in hooks:
            hook()
