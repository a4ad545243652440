"""The learner with its dataset, checkpoints and evaluations: the part of a run that every launcher shares."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import acme
import jax
from acme.utils import counting

from acmekit.errors import RunError, UsageError
from acmekit.launch import pace
from acmekit.launch.agent import EVALUATOR, LEARNER, Agent, seeds
from acmekit.launch.evaluation import Evaluator
from acmekit.launch.experiment import Job
from acmekit.launch.journal import Journal
from acmekit.launch.saving import Saver
from acmekit.launch.stopping import Stop
from acmekit.types import Counts, Nest

_log = logging.getLogger(__name__)

_STATUS_SECONDS = 0.5


class Trainer(acme.VariableSource):
    """`tables` names the builder's tables, and `started` is when the clock of `train_seconds` began."""

    def __init__(self, job: Job, agent: Agent, client: Any, tables: Sequence[str], stop: Stop, started: float) -> None:
        self.job, self.client, self.stop = job, client, stop
        self.stopped_early, self._pace = False, pace.Pace()
        self.evaluate_periodically: Callable[[], None] = self.evaluate
        self.more_status: Callable[[], dict[str, Any]] = dict
        self._agent, self._table_names = agent, tables
        self._tables: dict[str, dict[str, Any]] = {}
        self._limiters: dict[str, dict[str, Any]] = {}
        self._evaluator: Evaluator | None = None
        self._is_sound = True
        checkpoint = job.directory.checkpoints.latest(set_aside=True)
        self._counter = counting.Counter()
        self._counter.increment(**(checkpoint.progress["counter"] if checkpoint else {}))
        self._counted = checkpoint.progress["actor_steps"] if checkpoint else 0
        self.journal = Journal(job, checkpoint.progress if checkpoint else {}, started)
        self._evaluated = self.journal.last_evaluated
        self._make_learner()
        self._saver = Saver(job, self.learner, client, checkpoint)
        self._next_evaluation = self._following_evaluation()
        self._next_status = 0.0
        self._next_checkpoint = started + 60 * job.options.checkpoint_minutes
        self._deadline = started + 3600 * (job.options.max_hours or math.inf)

    def _make_learner(self) -> None:
        builder, client = self._agent.builder, self.client
        self.dataset = client.prefetch(builder.make_dataset_iterator(client))
        upstream = len(client.datasets)
        key = jax.random.PRNGKey(seeds(self.job.experiment.seed, LEARNER)[0])
        counter = counting.Counter(self._counter, prefix="learner", time_delta=0.0)
        self.learner = builder.make_learner(
            key, self._agent.networks, self.dataset, self.journal.logger, self._agent.spec, client, counter
        )
        self._datasets = [self.dataset, *client.datasets[upstream:]]  # The learner may have opened more for itself.
        self.updates_per_step: int = getattr(getattr(builder, "config", None), "num_sgd_steps_per_step", 1)

    @property
    def doing(self) -> str:
        return self._pace.activity

    @doing.setter
    def doing(self, activity: str) -> None:
        self._pace.turn_to(activity)

    def counts(self) -> Counts:
        return self.journal.counts()

    def pulse(self) -> Any:
        """Changes whenever the run moves."""
        return self.counts(), self._evaluator.steps if self._evaluator else 0

    def get_variables(self, names: Sequence[str]) -> list[Nest]:
        return self.learner.get_variables(names)

    def policy(self) -> Nest:
        return self.get_variables(["policy"])[0]

    @property
    def has_all_steps(self) -> bool:
        return self.stopped_early or self.journal.actor_steps >= self.job.experiment.max_num_actor_steps

    def ready(self, timeout: float = 0.0) -> bool:
        """Whether `learn` would find its data waiting."""
        return all(dataset.ready(timeout) for dataset in self._datasets)

    def learn(self) -> None:
        for dataset in self._datasets:  # A broken dataset raises here, while the state can still be saved.
            with contextlib.suppress(StopIteration):
                dataset.peek()
        self.doing, self._is_sound = pace.LEARNING, False
        self._counter.increment(actor_steps=self.journal.actor_steps - self._counted)
        self._counted, before = self.journal.actor_steps, getattr(self.learner, "updates", None)
        with self.stop.protected():
            try:
                self.learner.step()
            except StopIteration:
                raise RunError("the dataset ended.\nmake_dataset_iterator must return an endless iterator.") from None
            if isinstance(before, int):
                self.updates_per_step = self.learner.updates - before
            self.journal.learner_steps += self.updates_per_step
            self._is_sound = True

    def tick(self) -> None:
        """Does what has fallen due. Raises `Stopped` when the run should stop."""
        self.heartbeat()
        if time.monotonic() >= self._next_checkpoint:
            self.save()
        if self.journal.actor_steps >= self._next_evaluation and not self.has_all_steps:
            self._next_evaluation = self._following_evaluation()
            self.evaluate_periodically()

    def heartbeat(self) -> None:
        """The part of `tick` that is safe in the middle of other work."""
        if (now := time.monotonic()) >= self._next_status:
            self._next_status = now + _STATUS_SECONDS
            self._publish()
            if now >= self._deadline and not self.stop:
                _log.info(f"stopping, as --max-hours ({self.job.options.max_hours:g}) has passed")
                self.stop.request()
        self.stop.check()

    def _following_evaluation(self) -> float:
        every = self.job.options.eval_every
        return (self.journal.actor_steps // every + 1) * every if every and self.job.options.eval_episodes else math.inf

    def _publish(self, poll: bool = True, **more: Any) -> None:
        if poll:
            infos = self.client.tables()
            tables = {name: infos[name].counts() for name in self._table_names}
            if tables != self._tables:
                row = {f"{name}/{key}": value for name, counts in tables.items() for key, value in counts.items()}
                self.journal.write("replay", row)
            self._tables, self._limiters = tables, {name: _limiter_status(infos[name]) for name in tables}
        more |= self._pace.status(self.counts()) | self.more_status()
        self.journal.publish(time=time.time(), tables=self._tables, limiters=self._limiters, **more)

    def save(self, with_replay: bool = True) -> None:
        self.doing = "saving"
        with self.stop.protected():
            self.journal.flush()
            progress = self.journal.progress() | {"counter": self._counter.get_counts()}
            self._saver.save(progress, self.policy(), with_replay)
        self._next_checkpoint = time.monotonic() + 60 * self.job.options.checkpoint_minutes

    def evaluate(self, stream: int = EVALUATOR) -> None:
        """Evaluates the current weights in this process."""
        if self.job.options.eval_episodes and self._evaluated != self.counts():
            self.doing = pace.EVALUATING
            self._evaluator = self._evaluator or Evaluator.of(self.job, self._agent, stream, self.journal.actor_steps)
            policy, counts = self.policy(), self.counts()
            result = self._evaluator.evaluate(policy, counts, self.job.options.eval_episodes, self.heartbeat)
            self.record_evaluation(result, policy, counts)

    def record_evaluation(self, result: dict[str, Any], policy: Nest, counts: Counts) -> None:
        self._evaluated, self.journal.eval_return = counts, result["return_mean"]
        self.journal.write("evaluator", result, counts)
        with self.stop.protected():
            self._saver.keep_if_best(result["return_mean"], policy, counts)
        goal, callback = self.job.options.stop_at_return, self.job.experiment.on_evaluation
        is_enough = callback and callback(counts._asdict() | result)
        if (is_enough or (goal is not None and result["return_mean"] >= goal)) and not self.has_all_steps:
            self.stopped_early = True
            _log.info(f"finishing early, at an evaluation return of {result['return_mean']:,.2f}")

    @contextlib.contextmanager
    def running(self, stream: int = EVALUATOR, is_connected: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """Saves however the block ends, unless that was in the middle of an update; evaluates if it ends well."""
        finished = False
        try:
            try:
                yield
            except BaseException as error:
                if not self._is_sound:
                    if not isinstance(error, UsageError):
                        _log.warning("the run ended in the middle of an update, so its last checkpoint stands")
                elif self.journal.learner_steps or not isinstance(error, UsageError):
                    self._save_at_the_end(is_connected(), error)  # Not for a refused run, which leaves nothing.
                raise
            self._save_at_the_end(is_connected(), None)
            if not self.journal.learner_steps:
                _log.warning("the run ended before its first update. Raise --steps, or lower --min-replay-size.")
            self.evaluate(stream)
            finished = True
        finally:
            with self.stop.protected(), contextlib.ExitStack() as stack:
                stack.callback(self.journal.close)
                stack.callback(self.dataset.close)
                if self._evaluator:
                    stack.callback(self._evaluator.close)
                self._publish(poll=False, finished=finished, stopped_early=self.stopped_early)

    def _save_at_the_end(self, is_connected: bool, error: BaseException | None) -> None:
        self.journal.stop_the_clock()
        try:
            self.save(with_replay=is_connected)
            self._publish(poll=is_connected)
        except Exception as second:
            if not isinstance(error, Exception):
                raise
            _log.warning(f"no checkpoint could be saved after the failure: {second}")


def _limiter_status(table: Any) -> dict[str, Any]:
    names = ["min_size", "max_size", "inserts_waited", "samples_waited", *["samples_per_insert"] * table.has_ratio]
    return {name: getattr(table, name) for name in names}
