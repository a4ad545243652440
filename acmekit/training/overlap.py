"""Lets an actor in the learner's own process act while the learner computes.

What the actor and replay see changes only when a step begins. So a seeded run comes out the same however long the
steps take, and whenever a checkpoint or an evaluation has to wait for one.
"""

from collections.abc import Sequence

import jax

from acmekit import protocols
from acmekit.system.worker import Worker
from acmekit.types import Nest


class OverlappedLearner:
    """Has a thread compute a learner's steps, and meanwhile gives actors the weights from before the latest one.

    Args:
        learner: The learner.
        updates: The run's updates so far.
    """

    def __init__(self, learner: protocols.SplitLearner, updates: int) -> None:
        self.is_under_way = False
        """Whether a step has begun and not been finished."""
        self.updates_for_actors = updates
        self._learner = learner
        (self._policy,) = learner.get_variables(["policy"])
        self._has_compiled = False
        self._worker = Worker()
        # What a block such as `with jax.disable_jit()` sets does not reach another thread.
        self._has_same_settings = self._worker.submit(lambda: jax.config.values).result() == jax.config.values

    def begin_step(self, updates: int) -> None:
        """Hands over what the last step gave, which has brought the run to `updates`, and begins the next."""
        (self._policy,) = self._learner.get_variables(["policy"])
        self.updates_for_actors = updates
        # The first step runs the user's loss, which belongs in the thread that a debugger and Ctrl-C reach.
        self._learner.begin_step(self._worker if self._has_compiled and self._has_same_settings else None)
        self._has_compiled = True
        self.is_under_way = True
        self._learner.send_priorities()

    def finish_step(self) -> None:
        """Waits for the step that is under way."""
        self.is_under_way = False
        self._learner.finish_step()

    def send_priorities(self) -> None:
        """Gives replay the priorities that the next step would otherwise bring."""
        self._learner.send_priorities()

    def get_variables(self, names: Sequence[str]) -> list[Nest]:
        """The weights for each name. For any but "policy", this waits for the step that is under way."""
        return [self._policy if name == "policy" else self._learner.get_variables([name])[0] for name in names]

    def close(self) -> None:
        """Ends the thread, after any step that it computes."""
        self._worker.close(timeout=None)
