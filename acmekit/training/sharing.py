"""Evaluation on the training environment, for a simulator that can exist only once."""

from collections.abc import Callable

from acmekit.runs.options import RunOptions
from acmekit.training.rollout import RolloutWorker
from acmekit.training.tracking.counters import Counters


class BetweenEpisodes:
    """A hook that holds an evaluation back until the training episode has ended.

    An episode that goes on for another `eval_every` or `eval_max_steps` steps is cut short, as by a time limit.
    """

    def __init__(
        self, evaluate: Callable[[], None], rollout: RolloutWorker, counters: Counters, options: RunOptions
    ) -> None:
        self._evaluate = evaluate
        self._rollout = rollout
        self._counters = counters
        self._patience = min(options.eval_max_steps, options.eval_every)
        self._requested_at: int | None = None

    def request(self) -> None:
        """Asks for an evaluation."""
        if self._requested_at is None:
            self._requested_at = self._counters.actor_steps

    def __call__(self) -> None:
        if self._requested_at is None or self._counters.has_all_steps:
            return
        has_waited_enough = self._counters.actor_steps - self._requested_at >= self._patience
        if has_waited_enough or self._rollout.is_between_episodes():
            self._requested_at = None
            self._rollout.abandon_episodes()
            self._evaluate()
