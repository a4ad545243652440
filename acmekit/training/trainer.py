"""Puts together the learner's side of a run, which is the same under every launcher, and ends it in good order."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence

from acmekit import privacy, replay
from acmekit.envs import EnvironmentBatch
from acmekit.errors import UsageError
from acmekit.replay.addresses import ServerGone
from acmekit.replay.on_policy import FreshClient
from acmekit.runs import status
from acmekit.system.stopping import Stop
from acmekit.training import seeds
from acmekit.training.bound_builder import BoundBuilder
from acmekit.training.callbacks import Callbacks
from acmekit.training.checkpointer import Checkpointer, progress_of
from acmekit.training.context import RunContext
from acmekit.training.evaluator import Evaluator
from acmekit.training.fixed_data import FixedData
from acmekit.training.hooks import CheckpointHook, Heartbeat, Hook, StepHook
from acmekit.training.learner_driver import LearnerDriver
from acmekit.training.scores import Scores
from acmekit.training.tracking.counters import Counters
from acmekit.training.tracking.metrics_logger import MetricsLogger
from acmekit.training.tracking.phase_timer import PhaseTimer
from acmekit.training.tracking.status_writer import StatusWriter

_log = logging.getLogger(__name__)


class Trainer:
    """The learner, counters, metrics and checkpoints of a run, restored from its latest checkpoint.

    Args:
        context: The run.
        agent: Its builder.
        client: A client of its replay.
        table_names: The builder's tables.
        stop: This process's request to stop.
        started: When this launch began, by `time.monotonic`.
        actor_statuses: Describes the actors that run in other processes.
    """

    def __init__(
        self,
        context: RunContext,
        agent: BoundBuilder,
        client: replay.ReplayClient,
        table_names: Sequence[str],
        stop: Stop,
        started: float,
        actor_statuses: Callable[[], dict[str, status.ActorStatus]] = dict,
    ) -> None:
        self._context = context
        self._agent = agent
        self._client = client
        self.table_names = table_names
        self._stop = stop
        self._started = started
        self._evaluator: Evaluator | None = None
        self._is_connected: Callable[[], bool] = lambda: True

        self.phases = PhaseTimer()
        checkpoint = context.directory.checkpoints.latest(set_aside=True)
        experiment = context.experiment
        self.counters = Counters(experiment.budget, progress_of(checkpoint), started, experiment.is_offline)
        self._first_updates = self.counters.learner_steps
        self._fixed_data = FixedData(client, table_names)
        self.metrics = MetricsLogger(context, self.counters)
        (seed,) = seeds.derive(context.experiment.seed, seeds.LEARNER)
        num_environments = context.options.num_actors * context.num_envs
        self.fresh = FreshClient(client, table_names[0], num_environments) if agent.on_policy else None
        """In an on-policy run, what stands between the experience table and the learner's dataset."""
        dataset_client = replay.as_client(self.fresh or client)
        self.learner = LearnerDriver(
            agent, client, dataset_client, seed, self.metrics.make_logger, self.counters, self.phases, stop
        )
        self._checkpointer = Checkpointer(context, self.learner.learner, client, table_names, self.counters)
        self._checkpointer.restore(checkpoint)
        self._callbacks = Callbacks(experiment.callbacks, self.counters, self.metrics)
        self.scores = Scores(context, self.counters, self.metrics, self._checkpointer, self._callbacks, stop)
        self._status = StatusWriter(context.directory, self.counters, self.metrics, self.phases, actor_statuses)
        self._heartbeat = Heartbeat(self._write_status, stop, context.options.max_hours, started)

    def hooks(self, evaluate: Callable[[], None]) -> list[Hook]:
        """The hooks that every run has. `evaluate` makes a periodic evaluation, or asks another node for one."""
        options = self._context.options
        periodic: list[tuple[Hook, int]] = [
            (functools.partial(self._save, is_interim=False), options.checkpoint_every),
            (evaluate, options.eval_every if options.eval_episodes else 0),
            (self._note_tables, self.metrics.log_every),
            (self._call_back, options.callback_every if self._context.experiment.callbacks else 0),
        ]
        return [
            self._heartbeat,
            CheckpointHook(functools.partial(self._save, is_interim=True), options.checkpoint_minutes, self._started),
            *(StepHook(work, self.counters, every) for work, every in periodic if every),
        ]

    def _call_back(self) -> None:
        if self._callbacks.is_waiting():
            self.learner.finish_step()
            self._callbacks.call(self.learner.current_weights())

    def evaluate_in(self, training: EnvironmentBatch) -> None:
        """Has every evaluation use the training environments."""
        (seed,) = seeds.derive(self._context.experiment.seed, seeds.EVALUATOR, start=self.counters.actor_steps)
        options = self._context.options
        self._evaluator = Evaluator(
            training, self._agent, seed, options.eval_max_steps, is_shared=True, info_names=options.log_info
        )

    def progress_token(self) -> object:
        """A value that changes whenever the run moves."""
        return self.counters.counts(), self._evaluator.steps if self._evaluator else 0, self._fixed_data.progress()

    def evaluate(self, stream: int = seeds.EVALUATOR) -> None:
        """Evaluates the current weights in this process, unless that has been done. The first call picks the seeds."""
        self.learner.finish_step()
        if self.scores.last_evaluated != self.counters.counts():
            self._play_episodes(stream, sample=False)

    def _play_episodes(self, stream: int, sample: bool) -> None:
        episodes = self._context.options.eval_episodes
        if not episodes:
            return
        self.phases.enter(status.EVALUATING)
        if self._evaluator is None:
            self._evaluator = Evaluator.of(self._context, self._agent, stream, self.counters.actor_steps)
        weights = self.learner.current_weights()
        result = self._evaluator.evaluate(weights, episodes, self._heartbeat, sample)
        if sample:
            self.scores.record_sampled(result)
        else:
            self.scores.record(result, weights)

    @contextlib.contextmanager
    def running(self, stream: int = seeds.EVALUATOR, is_connected: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """The block in which to train. It fills any fixed tables, saves however it ends, and evaluates if it ends well.

        Args:
            stream: The seeds of the final evaluation.
            is_connected: Whether replay can still be reached.
        """
        self._is_connected = is_connected
        finished = False
        try:
            try:
                self._fixed_data.fill(self._agent, self._context.experiment, self._heartbeat)
                yield
            except BaseException as error:
                self._save_after(error)
                raise
            self._save_last()
            self._say_how_it_went()
            self.evaluate(stream)
            if self._agent.has_stochastic_policy:
                self._play_episodes(stream, sample=True)
            self._call_back()
            finished = True
        finally:
            with self._stop.protected(), contextlib.ExitStack() as stack:
                stack.callback(self.metrics.close)
                stack.callback(self.learner.close)
                if self._evaluator:
                    stack.callback(self._evaluator.close)
                self._status.write(finished, self.counters.stopped_early)

    def _say_how_it_went(self) -> None:
        if self._is_connected() and self.counters.learner_steps > self._first_updates:
            self._fixed_data.warn_if_unread()
        report = self.counters.on_policy
        if not self.counters.learner_steps:
            way_out = "make its rollouts smaller" if report else "lower --min-replay-size"
            _log.warning(f"the run ended before its first update. Raise --steps, or {way_out}.")
        elif report:
            _log.info(
                f"on-policy: all {report['fresh_items']:,} items that this launch learned from came from the current "
                f"weights; {report['dropped_items']:,} more came too late, and were dropped"
            )

    def _save_after(self, error: BaseException) -> None:
        is_refusal = isinstance(error, UsageError)
        if self.learner.is_mid_update:
            if not is_refusal and self._context.directory.checkpoints.count():
                _log.warning("the run ended in the middle of an update, so its last checkpoint stands")
            return
        if is_refusal and not self.counters.learner_steps:  # A refused run leaves nothing behind.
            return
        try:
            self._save_last()
        except Exception as second_error:
            if not isinstance(error, Exception):  # After a mere stop, this is the failure to report.
                raise
            _log.warning(f"no checkpoint could be saved after the failure: {privacy.redact(str(second_error))}")

    def _save_last(self) -> None:
        self.learner.finish()
        self.counters.stop_the_clock()
        self._save(is_interim=not self.counters.has_all_steps, is_last=True)
        self._write_status()

    def _save(self, is_interim: bool, is_last: bool = False) -> None:
        self.learner.finish_step()
        self.phases.enter(status.SAVING)
        with self._stop.protected():
            self.metrics.release_held_rows()
            self.metrics.flush()
            self._checkpointer.save(self._is_connected(), is_interim, is_last)

    def _write_status(self) -> None:
        self._note_tables()
        self._status.write()

    def _note_tables(self) -> None:
        if self._is_connected():
            with contextlib.suppress(ServerGone):  # The training loop meets that too, and a save must go on.
                tables = self._client.tables()
                self._status.note_tables([tables[name] for name in self.table_names])
