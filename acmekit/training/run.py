"""A run's bookkeeping, apart from the driver that makes its steps and updates.

A driver trains inside `Run.driven_by`. It adds its steps and updates to the run's progress, and calls `tick` between
pieces of work, however large those are. The run then saves, evaluates and calls back whenever that is due.
"""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

import jax
import numpy as np

from acmekit import privacy
from acmekit.envs import EnvironmentBatch
from acmekit.errors import UsageError
from acmekit.replay import TableInfo
from acmekit.runs import status
from acmekit.runs.status import Progress
from acmekit.settings import spelled
from acmekit.system.devices import default_device, has_accelerator
from acmekit.system.stopping import Stop
from acmekit.system.timers import Interval, StepInterval
from acmekit.training import seeds
from acmekit.training.bound_builder import BoundBuilder
from acmekit.training.callbacks import RunState, asks_to_finish, logged_row
from acmekit.training.checkpointer import Checkpointer, DriverState
from acmekit.training.context import RunContext
from acmekit.training.evaluator import Evaluator, PlaysEpisodes
from acmekit.training.metrics import Clock, MetricsLogger
from acmekit.training.self_play import OpponentPool
from acmekit.training.weights import PolicySnapshot
from acmekit.types import Counts

_log = logging.getLogger(__name__)

_STATUS_SECONDS = 0.5
_STAMP = (*Counts._fields, "seconds")


class Driver(Protocol):
    """What a `Run` asks of whatever makes its steps and updates."""

    @property
    def is_mid_update(self) -> bool:
        """Whether an error has broken into an update, so that the learner's state must not be saved."""

    def weights(self) -> PolicySnapshot:
        """The policy's newest weights. It waits for any update that is still being computed, and counts it."""

    def state(self) -> DriverState:
        """The rest of what a checkpoint holds. It is asked for right after `weights`."""

    def tables(self) -> Sequence[TableInfo]:
        """The builder's tables as they now are, or none while replay cannot be reached."""

    def save_replay(self, is_last: bool) -> None:
        """Saves replay beside the checkpoint that was just written, if the run's options ask for that."""

    def finish(self) -> None:
        """Completes any work that is under way, before the launch's last checkpoint."""


class Run:
    """The progress, metrics, checkpoints, evaluations and callbacks of a run, continued from its latest checkpoint.

    Args:
        context: The experiment, its options and its directory.
        agent: Its builder, for the evaluation policy.
        stop: This process's request to stop.
        started: When this launch began, by `time.monotonic`.
        final_seeds: The stream of seeds for the final evaluation, if that is the first in this process.
    """

    def __init__(
        self, context: RunContext, agent: BoundBuilder, stop: Stop, started: float, final_seeds: int = seeds.EVALUATOR
    ) -> None:
        options = context.options
        self.context = context
        self.stop = stop
        self.budget = context.experiment.budget
        self.checkpointer = Checkpointer(context.directory, options)
        self.progress = Progress.at(self.checkpointer.resumed_from)
        if has_accelerator():
            self.progress.accelerator = default_device().device_kind
            _log.info(f"the learner computes on {self.progress.accelerator}")
        self.opponent_pool = OpponentPool(context, self.checkpointer.resumed_from)
        self.clock = Clock(started - self.progress.train_seconds)
        self.metrics = MetricsLogger(context, self.progress, self.clock)
        self.evaluator: PlaysEpisodes | None = None
        self._driver: Driver
        self._agent = agent
        self._is_offline = context.experiment.is_offline
        self._final_seeds = final_seeds

        self._deadline = started + 3600 * (options.max_hours or math.inf)
        self._timed_checkpoint_at = started + 60 * options.checkpoint_minutes
        self._status_interval = Interval(_STATUS_SECONDS, starts_due=True)
        self._checkpoint_interval = StepInterval(options.checkpoint_every, self.position)
        self._eval_interval = StepInterval(options.eval_every if options.eval_episodes else 0, self.position)
        self._tables_interval = StepInterval(self.metrics.log_every, self.position)
        self._callback_interval = StepInterval(options.callback_every, self.position)

        self._called_back_at: int | None = None
        self._evaluated_at: Counts | None = None
        if row := self.metrics.last_row("evaluator"):  # It may have come after the checkpoint, with the same weights.
            self._evaluated_at = Counts(int(row["actor_steps"]), int(row["learner_steps"]))
            values = {name: float(text) for name, text in row.items() if text and name not in _STAMP}
            self.progress.eval_metrics = _finite(values)
            if row.get("return_mean"):
                self.progress.eval_return = float(row["return_mean"])
                self.progress.eval_episodes_cut_off = int(float(row.get("episodes_cut_off") or 0))

    @property
    def position(self) -> int:
        """How far the run is, in the unit of its budget: environment steps or, if it is offline, updates."""
        return self.progress.learner_steps if self._is_offline else self.progress.actor_steps

    @property
    def has_all_steps(self) -> bool:
        """Whether the run has used its budget, or has been stopped early."""
        return self.progress.stopped_early or self.position >= self.budget

    def steps_until_due(self) -> int:
        """How far a driver may go before the run ends, or `tick` has to save, evaluate or call back."""
        intervals = [self._checkpoint_interval, self._eval_interval]
        if self.context.experiment.callbacks:
            intervals.append(self._callback_interval)
        return int(min(self.budget, *(interval.due_at for interval in intervals))) - self.position

    @contextlib.contextmanager
    def driven_by(self, driver: Driver) -> Iterator[None]:
        """The block in which a driver trains. The run is saved however it ends, and evaluated if it ends well."""
        self._driver = driver
        try:
            try:
                self._fill_opponent_pool()
                yield
            except BaseException as error:
                self._save_after(error)
                raise
            self._save_last()
            self._log_outcome()
            self.evaluate(self._final_seeds)
            self._evaluate_with_sampled_actions()
            self._run_callbacks_if_new_step()
            self.progress.finished = True
        finally:
            with self.stop.protected(), contextlib.ExitStack() as closing:
                if self.evaluator:  # Here, while the watchdog can still report a simulator that hangs as it closes.
                    closing.callback(self.evaluator.close)
                self.metrics.write_status()

    def record_steps(self, steps: int, episodes: Iterable[Mapping[str, float]], version: int | None = None) -> None:
        """Counts environment steps, and logs the episodes that ended in them.

        Args:
            steps: The steps since the last call, over all environments.
            episodes: A row of metrics for each, with its `episode_return`.
            version: The updates behind the weights that acted, if those were not the newest.
        """
        progress = self.progress
        progress.actor_steps += steps
        for episode in episodes:
            updates = progress.learner_steps if version is None else version
            self.metrics.write_episode(episode, Counts(progress.actor_steps, updates))

    def tick(self, request_evaluation: Callable[[], None] | None = None) -> None:
        """Does the periodic work that is due. Raises `Stopped` on a request to stop.

        Args:
            request_evaluation: Called in place of `evaluate`, by a driver that evaluates elsewhere or later.
        """
        self.heartbeat()
        self._fill_opponent_pool()
        if time.monotonic() >= self._timed_checkpoint_at:
            self._save(is_scheduled=False)
            self._timed_checkpoint_at = time.monotonic() + 60 * self.context.options.checkpoint_minutes

        # The end of the run has its own checkpoint, evaluation and callback.
        position = self.position
        if self._checkpoint_interval.is_due(position) and not self.has_all_steps:
            self._save(is_scheduled=True)
        if self._eval_interval.is_due(position) and not self.has_all_steps:
            (request_evaluation or self.evaluate)()
        if self._tables_interval.is_due(position) and not self.has_all_steps:
            self._log_tables()
        if self._callback_interval.is_due(position) and not self.has_all_steps:
            self._run_callbacks_if_new_step()

    def _fill_opponent_pool(self) -> None:
        if self.opponent_pool.is_due(self.progress.actor_steps):
            self.opponent_pool.add(self._driver.weights())

    def heartbeat(self) -> None:
        """The part of `tick` that is safe in the middle of other work: the status, `max_hours` and stopping."""
        if self._status_interval.is_due():
            self._log_tables()
            self.metrics.write_status()
            if time.monotonic() >= self._deadline and not self.stop:
                _log.info(f"stopping, as --max-hours ({self.context.options.max_hours:g}) has passed")
                self.stop.request()
        self.stop.check()

    def close(self) -> None:
        """Closes the metrics."""
        with self.stop.protected():
            self.metrics.close()

    # Evaluation

    def evaluate(self, stream: int = seeds.EVALUATOR) -> None:
        """Evaluates the newest weights in this process, unless that has been done. The first call picks the seeds."""
        if not self.context.options.eval_episodes:
            return
        weights = self._driver.weights()
        if weights.taken_at != self._evaluated_at:
            self.record_evaluation(self._play_episodes(weights, stream, sample=False), weights)

    def evaluate_in(self, training: EnvironmentBatch) -> None:
        """Has every evaluation use the training environments."""
        options = self.context.options
        (seed,) = seeds.derive(self.context.experiment.seed, seeds.EVALUATOR, start=self.progress.actor_steps)
        self.evaluator = Evaluator(
            training,
            self._agent,
            seed,
            options.eval_max_steps,
            is_shared=True,
            info_names=options.log_info,
            is_competitive=options.competitive,
        )

    def record_evaluation(self, result: dict[str, float], weights: PolicySnapshot) -> None:
        """Logs what `Evaluator.evaluate` gave, keeps the best policy, and stops a run that is good enough."""
        score = result.get("return_mean")  # Held-out episodes give none.
        self._evaluated_at = weights.taken_at
        self.progress.eval_return = score
        self.progress.eval_metrics = _finite(result)
        self.progress.eval_episodes_cut_off = int(result.get("episodes_cut_off", 0))
        self.metrics.write("evaluator", result, weights.taken_at)
        with self.stop.protected():
            if score is None:
                self.checkpointer.keep_if_best(weights, held_out_error=result["better_half_action_error"])
            else:
                self.checkpointer.keep_if_best(weights, eval_return=score)

        row = weights.taken_at._asdict() | result
        on_evaluation, goal = self.context.experiment.on_evaluation, self.context.options.stop_at_return
        user_has_enough = on_evaluation is not None and asks_to_finish(on_evaluation(dict(row)))
        if score is None and user_has_enough:
            self._stop_early("as on_evaluation returned True")
        elif score is not None and (user_has_enough or (goal is not None and score >= goal)):
            self._stop_early(f"at an evaluation return of {score:,.2f}")
        self._run_callbacks(weights, row)

    def _evaluate_with_sampled_actions(self) -> None:
        plays = self.context.experiment.has_environment and self.context.options.eval_episodes
        if plays and self._agent.has_stochastic_policy:
            result = self._play_episodes(self._driver.weights(), self._final_seeds, sample=True)
            self.progress.eval_return_sampled = result["return_mean"]
            self.progress.eval_episodes_cut_off += int(result["episodes_cut_off"])

    def _play_episodes(self, weights: PolicySnapshot, stream: int, sample: bool) -> dict[str, float]:
        self.clock.enter(status.EVALUATING)
        if self.evaluator is None:
            self.evaluator = Evaluator.of(self.context, self._agent, stream, self.progress.actor_steps)
        return self.evaluator.evaluate(weights, self.context.options.eval_episodes, self.heartbeat, sample)

    # Callbacks

    def _run_callbacks_if_new_step(self) -> None:
        """Calls the callbacks, unless they have seen this step after its evaluation."""
        if self.context.experiment.callbacks and self._called_back_at != self.position:
            self._run_callbacks(self._driver.weights())

    def _run_callbacks(self, weights: PolicySnapshot, evaluation: dict[str, float] | None = None) -> None:
        callbacks, counts = self.context.experiment.callbacks, weights.taken_at
        if not callbacks:
            return
        self._called_back_at = counts.position(self._is_offline)
        state = RunState(
            step=self._called_back_at,
            actor_steps=counts.actor_steps,
            learner_steps=counts.learner_steps,
            metrics=self.metrics.latest_values(),
            evaluation=evaluation,
            params=jax.tree.map(np.array, weights.policy),
            log=lambda values: self.metrics.write("callbacks", logged_row(values), counts),
            seed=self.context.experiment.seed,
        )
        answers = [callback(state) for callback in callbacks]
        if any(map(asks_to_finish, answers)):
            self._stop_early("as a callback returned True")

    def _stop_early(self, reason: str) -> None:
        if not self.has_all_steps:
            self.progress.stopped_early = True
            _log.info(f"finishing early, {reason}")

    # Checkpoints

    def _save(self, is_scheduled: bool, is_last: bool = False) -> None:
        weights = self._driver.weights()
        self.clock.enter(status.SAVING)
        with self.stop.protected():
            self.metrics.flush()
            self.progress.train_seconds = round(self.clock.train_seconds(), 3)
            opponents = self.opponent_pool.for_checkpoint()
            self.checkpointer.save(self.progress, weights, self._driver.state(), is_scheduled, opponents)
            self._driver.save_replay(is_last)

    def _save_last(self) -> None:
        self._driver.finish()
        self.clock.stop()
        self._save(is_scheduled=self.has_all_steps, is_last=True)
        self._log_tables()
        self.metrics.write_status()

    def _save_after(self, error: BaseException) -> None:
        """Saves what can be saved after a failure, or after a request to stop."""
        is_refusal = isinstance(error, UsageError)
        if self._driver.is_mid_update:
            if not is_refusal and self.context.directory.checkpoints.count():
                _log.warning("the run ended in the middle of an update, so its last checkpoint stands")
            return
        if is_refusal and not self.progress.learner_steps:  # A refused run leaves nothing behind.
            return
        try:
            self._save_last()
        except Exception as second_error:
            if not isinstance(error, Exception):  # After a mere stop, this is the failure to report.
                raise
            _log.warning(f"no checkpoint could be saved after the failure: {privacy.redact(str(second_error))}")

    # Logging

    def _log_tables(self) -> None:
        if tables := self._driver.tables():
            self.metrics.write_tables(tables)

    def _log_outcome(self) -> None:
        report = self.progress.on_policy
        if not self.progress.learner_steps:
            way_out = "make its rollouts smaller" if report else f"lower {spelled('min_replay_size')}"
            _log.warning(f"the run ended before its first update. Raise {spelled('steps')}, or {way_out}.")
        elif report and self.context.options.launcher != "compiled":  # There no item can be late.
            _log.info(
                f"on-policy: all {report['fresh_items']:,} items that this launch learned from came from the current "
                f"weights; {report['dropped_items']:,} more came too late, and were dropped"
            )


def _finite(metrics: Mapping[str, float]) -> dict[str, float]:
    """Those that JSON can hold."""
    return {name: value for name, value in metrics.items() if math.isfinite(value)}
