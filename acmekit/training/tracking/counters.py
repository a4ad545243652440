"""The one place where a run's steps, updates and seconds are counted."""

import time
from collections.abc import Callable

from acme.utils import counting

from acmekit import protocols
from acmekit.envs.running_statistics import Statistics
from acmekit.runs.status import Progress
from acmekit.types import Counts


class Counters:
    """How far a run is.

    Args:
        budget: The environment steps that the run should take or, if it is offline, the updates.
        start: Where it is resumed from.
        started: When this launch began, by `time.monotonic`.
        is_offline: Whether the agent learns from fixed data.
    """

    def __init__(self, budget: int, start: Progress, started: float, is_offline: bool = False) -> None:
        self.is_offline = is_offline
        self.actor_steps = start.actor_steps
        self.learner_steps = start.learner_steps
        self.eval_return = start.eval_return
        self.eval_return_sampled: float | None = None
        self.eval_episodes_cut_off = 0
        self.stopped_early = False
        """Whether an evaluation was good enough to finish the run."""
        self.normalisers: Callable[[], Statistics] = lambda: start.normalisers
        """Gives what the environment's normalisers have counted. Whoever has newer statistics replaces it."""
        self.on_policy: dict[str, int] | None = None
        """See `Status.on_policy`."""
        self._budget = budget
        self._started = started - start.train_seconds
        self._ended: float | None = None
        self._acme_counter = counting.Counter()
        self._acme_counter.increment(**start.counter)
        self._steps_in_acme_counter = start.actor_steps

    def counts(self) -> Counts:
        """The steps and the updates."""
        return Counts(self.actor_steps, self.learner_steps)

    @property
    def position(self) -> int:
        """How far the run is, in the unit of its budget."""
        return self.learner_steps if self.is_offline else self.actor_steps

    @property
    def left(self) -> int:
        """What is left of the budget."""
        return self._budget - self.position

    @property
    def has_all_steps(self) -> bool:
        """Whether the run needs no more environment steps or, if it is offline, no more updates."""
        return self.stopped_early or self.position >= self._budget

    @property
    def seconds(self) -> float:
        """The training time, over all launches."""
        return (self._ended or time.monotonic()) - self._started

    def stop_the_clock(self) -> None:
        """Leaves all that follows, such as the final evaluation, out of `seconds`."""
        self._ended = self._ended or time.monotonic()

    def make_learner_counter(self) -> protocols.Counter:
        """The Acme counter for `make_learner`, in which a learner can also read `actor_steps`."""
        return counting.Counter(self._acme_counter, prefix="learner", time_delta=0.0)

    def update_learner_counter(self) -> None:
        """Brings the `actor_steps` of that counter up to date."""
        self._acme_counter.increment(actor_steps=self.actor_steps - self._steps_in_acme_counter)
        self._steps_in_acme_counter = self.actor_steps

    def progress(self, max_priorities: dict[str, float]) -> Progress:
        """What a checkpoint must hold for the counting to go on from here."""
        return Progress(
            actor_steps=self.actor_steps,
            learner_steps=self.learner_steps,
            train_seconds=round(self.seconds, 3),
            eval_return=self.eval_return,
            counter=self._acme_counter.get_counts(),
            max_priorities=max_priorities,
            normalisers=self.normalisers(),
        )
