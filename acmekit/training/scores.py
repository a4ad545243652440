"""What follows from an evaluation, wherever it was played."""

import logging

from acmekit.system.stopping import Stop
from acmekit.training.callbacks import Callbacks
from acmekit.training.checkpointer import Checkpointer
from acmekit.training.context import RunContext
from acmekit.training.run_state import asks_to_finish
from acmekit.training.tracking.counters import Counters
from acmekit.training.tracking.metrics_logger import MetricsLogger
from acmekit.training.weights import HeldVariables
from acmekit.types import Counts

_log = logging.getLogger(__name__)


class Scores:
    """Logs each evaluation, keeps the best policy, and finishes a run that is good enough."""

    def __init__(
        self,
        context: RunContext,
        counters: Counters,
        metrics: MetricsLogger,
        checkpointer: Checkpointer,
        callbacks: Callbacks,
        stop: Stop,
    ) -> None:
        self._goal = context.options.stop_at_return
        self._on_evaluation = context.experiment.on_evaluation
        self._counters = counters
        self._metrics = metrics
        self._checkpointer = checkpointer
        self._callbacks = callbacks
        self._stop = stop
        self.last_evaluated: Counts | None = None
        """The step counts at the latest row of evaluator.csv."""
        if row := metrics.last_row("evaluator"):  # It may have come after the checkpoint, with the same weights.
            self.last_evaluated = Counts(int(row["actor_steps"]), int(row["learner_steps"]))
            if row.get("return_mean"):
                counters.eval_return = float(row["return_mean"])
                counters.eval_episodes_cut_off = int(float(row.get("episodes_cut_off") or 0))

    def record(self, result: dict[str, float], weights: HeldVariables) -> None:
        """Takes in what `Evaluator.evaluate` gave for these weights."""
        score = result["return_mean"]
        self.last_evaluated = weights.taken_at
        self._counters.eval_return = score
        self._counters.eval_episodes_cut_off = int(result["episodes_cut_off"])
        self._metrics.write("evaluator", result, weights.taken_at)
        with self._stop.protected():
            self._checkpointer.keep_if_best(weights, score)

        row = weights.taken_at._asdict() | result
        user_has_enough = self._on_evaluation and asks_to_finish(self._on_evaluation(dict(row)))
        goal_is_reached = self._goal is not None and score >= self._goal
        if (user_has_enough or goal_is_reached) and not self._counters.has_all_steps:
            self._counters.stopped_early = True
            _log.info(f"finishing early, at an evaluation return of {score:,.2f}")
        self._callbacks.call(weights, row)

    def record_sampled(self, result: dict[str, float]) -> None:
        """Takes in what the final weights gave with sampled actions. Only the summary shows it."""
        self._counters.eval_return_sampled = result["return_mean"]
        self._counters.eval_episodes_cut_off += int(result["episodes_cut_off"])
