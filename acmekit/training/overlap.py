"""Lets an actor in the learner's own process act while the learner computes.

What the actor and replay see changes only when a step begins. So a seeded run comes out the same however long the
steps take, and whenever a checkpoint or an evaluation has to wait for one.
"""

from collections.abc import Sequence

import jax

from acmekit import protocols
from acmekit.system.threads import Worker
from acmekit.types import Nest


class OverlappedLearner:
    """Has a thread compute a learner's steps, and meanwhile gives actors the weights from before the latest one.

    Args:
        learner: The builder's learner, whose `step` and `get_variables` are called as ever, in this thread.
        shared: The shared learner within it.
        updates: The run's updates so far.
    """

    def __init__(self, learner: protocols.Learner, shared: protocols.ThreadedLearner, updates: int) -> None:
        self.is_under_way = False
        """Whether a step has begun and not been finished."""
        self.updates_for_actors = updates
        self._learner = learner
        self._shared = shared
        (self._policy,) = learner.get_variables(["policy"])
        self._worker = Worker()
        # What a block such as `with jax.disable_jit()` sets does not reach another thread.
        self._has_same_settings = self._worker.submit(lambda: jax.config.values).result() == jax.config.values

    def begin_step(self, updates: int) -> None:
        """Hands over what the last step gave, which has brought the run to `updates`, and begins the next."""
        (self._policy,) = self._learner.get_variables(["policy"])
        self.updates_for_actors = updates
        self._learner.step()
        self.is_under_way = True
        # Only now, as the first step traces the user's loss, which belongs in the thread that a debugger reaches.
        if self._has_same_settings:
            self._shared.worker = self._worker

    def finish_step(self) -> None:
        """Waits for the step that is under way."""
        self.is_under_way = False
        self._shared.finish_step()

    def send_priorities(self) -> None:
        """Gives replay the priorities that the next step would otherwise bring."""
        self._shared.send_priorities()

    def get_variables(self, names: Sequence[str]) -> list[Nest]:
        """The weights for each name. For any but "policy", this waits for the step that is under way."""
        return [self._policy if name == "policy" else self._learner.get_variables([name])[0] for name in names]

    def close(self) -> None:
        """Ends the thread, after any step that it computes."""
        self._shared.worker = None
        self._worker.close(timeout=None)
