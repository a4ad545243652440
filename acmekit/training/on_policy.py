"""On-policy training, in which acting and learning take turns.

Whenever the learner's dataset needs a rollout, the actors are given the current weights, each writes its share of the
items, and they wait. docs/architecture.md argues why no item is stale.
"""

import logging
from collections.abc import Callable, Sequence

import acme

from acmekit import protocols, replay
from acmekit.envs.running_statistics import Statistics
from acmekit.errors import UsageError
from acmekit.replay.on_policy import FreshClient, StampingClient
from acmekit.runs import status
from acmekit.system.timers import Interval
from acmekit.training import pacing
from acmekit.training.bound_builder import BoundBuilder
from acmekit.training.context import RunContext
from acmekit.training.rollout import RolloutWorker
from acmekit.training.trainer import Trainer
from acmekit.training.weights import HeldVariables, RolloutRequest
from acmekit.types import Counts, Nest

_log = logging.getLogger(__name__)

_POLL_SECONDS = 0.002
_OPENING_SECONDS = 30.0
# Acme's own actors fetch once in 1,000 calls of `update`.
_MOST_UPDATE_CALLS = 10_000
_ROLLOUTS_BEFORE_JUDGING = 5
_LARGE_WASTE = 0.25


class Rollouts:
    """The learner's side. It asks for a rollout whenever the dataset needs one, and collects the items.

    Args:
        trainer: The run's learner and counters.
        client: The client from which the learner's dataset was made.
        ask: Has the actors write a rollout with the current weights.
    """

    def __init__(self, trainer: Trainer, client: FreshClient, ask: Callable[[RolloutRequest], None]) -> None:
        self.is_open = False
        """Whether a rollout has been asked for, and is not complete."""
        self._counters = trainer.counters
        self._learner = trainer.learner
        self._client = client
        self._ask = ask
        self._other_tables = trainer.table_names[1:]
        self._latest_version: int | None = None
        """That of the weights behind the dataset's latest rollout."""
        self._has_warned = False
        self._opening = Interval(_OPENING_SECONDS)
        self._report = self._counters.on_policy = {"rollouts": 0, "fresh_items": 0, "dropped_items": 0}

    def has_data(self) -> bool:
        """Whether the learner can step. If it cannot without another rollout, this asks for one."""
        if self.is_open:
            return False
        has_data = self._learner.has_data()
        self._require_plain_reading(has_data)
        # Asked again, as a generator in another thread may have yielded once more before it wanted a rollout.
        if not has_data and self._needs_steps() and not self._learner.has_data():
            if self._client.is_wanted and self._latest_version == self._counters.learner_steps:
                raise _reads_ahead()
            self.is_open = True
            if not self._counters.has_all_steps:
                self._ask(RolloutRequest(self._client.table, self._client.size))
        return has_data

    def _require_plain_reading(self, has_data: bool) -> None:
        if self._client.is_read_ahead:
            raise _reads_ahead()
        if not self._client.size and (has_data or self._opening.is_due()):
            raise UsageError(
                f"an on-policy agent must read table {self._client.table!r} through the client that it is given.\n"
                "Use replay_client.dataset(table, size) in make_dataset_iterator."
            )

    def _needs_steps(self) -> bool:
        """Whether the dataset wants a rollout, or has one while a further table of the learner's is still filling."""
        if self._client.is_wanted:
            return True
        if not (self._client.rollouts and self._other_tables):
            return False
        tables = self._client.tables()
        return not all(tables[name].can_sample() for name in self._other_tables)

    def wait(self, seconds: float) -> None:
        """Waits a moment for the open rollout's items or, with none open, for the learner's dataset."""
        if not self.is_open:
            self._learner.has_data(_POLL_SECONDS)
        elif self._client.collect(self._counters.learner_steps, seconds):
            self.is_open = False
            self._count_rollout()

    def _count_rollout(self) -> None:
        client, report = self._client, self._report
        self._latest_version = self._counters.learner_steps
        report.update(rollouts=client.rollouts, fresh_items=client.rollouts * client.size, dropped_items=client.dropped)
        waste = client.dropped / (client.dropped + report["fresh_items"])
        if client.rollouts >= _ROLLOUTS_BEFORE_JUDGING and waste > _LARGE_WASTE and not self._has_warned:
            self._has_warned = True
            _log.warning(
                f"{waste:.0%} of the items come too late for their rollout, and are dropped. To waste none, use an "
                f"UnrollAdder, make a rollout ({client.size:,} items) a multiple of the run's environments "
                f"({client.num_environments:,}), and run as many actors as --num-actors."
            )


def _reads_ahead() -> UsageError:
    return UsageError(
        "make_dataset_iterator asks for a rollout before the last has been learned from, so it would be stale by its "
        "turn.\nRead the client's dataset with no prefetching of your own, and yield before you take its next element."
    )


class _PinnedWeights(acme.VariableSource):
    """The weights of one rollout, with the steps of the run as they go on."""

    def __init__(self, run: protocols.CountedVariableSource) -> None:
        self.weights = HeldVariables(run.get_variables(["policy"])[0], run.counts())
        self.fetches = 0
        self._run = run

    def get_variables(self, names: Sequence[str]) -> list[Nest]:
        self.fetches += 1
        return self.weights.get_variables(names)

    def counts(self) -> Counts:
        return Counts(self._run.counts().actor_steps, self.weights.taken_at.learner_steps)


class OnPolicyActor:
    """An actor's side. It writes its share of each rollout, with one version of the weights.

    Args:
        context: The run.
        agent: Its builder.
        client: A client of its replay.
        run: Gives the first weights, and the run's counts.
        normalisers: The statistics that the environments' normalisers start from.
        index: This actor's number among the run's.
    """

    def __init__(
        self,
        context: RunContext,
        agent: BoundBuilder,
        client: replay.ReplayClient,
        run: protocols.CountedVariableSource,
        normalisers: Statistics,
        index: int = 0,
    ) -> None:
        self._client = StampingClient(client)
        self._index = index
        self._source = _PinnedWeights(run)
        self._goal = 0
        """The count of written items at which its share is complete."""
        self.rollout = RolloutWorker(context, agent, replay.as_client(self._client), self._source, normalisers, index)
        if self.rollout.writes_episodes and self.rollout.environments.size > 1:
            self.rollout.close()
            raise UsageError(
                "with several environments, a rollout of whole episodes would take those that end first, and so leave "
                "out the long ones.\nGive --num-envs 1, with as many actors as you like, or use an UnrollAdder."
            )

    @property
    def is_due(self) -> bool:
        """Whether it has not yet written its share."""
        return self._client.stamped < self._goal

    def begin(self, weights: HeldVariables, request: RolloutRequest) -> None:
        """Starts on its share of a rollout, unless it is doing just that."""
        version = weights.taken_at.learner_steps
        if self.is_due and version == self._client.version:
            return
        self.rollout.cut_episodes()  # What the adders still hold goes out under the old stamp.
        self._client.table = request.table
        self._client.version = version
        self._source.weights = weights
        self._fetch()
        self._goal = self._client.stamped + request.share_of(self._index)

    def _fetch(self) -> None:
        before = self._source.fetches
        for _ in range(_MOST_UPDATE_CALLS):
            self.rollout.fetch_weights()
            if self._source.fetches > before:
                return
        raise UsageError(
            "an on-policy agent's actor must take new weights, but its update() does not.\n"
            "Call variable_source.get_variables(['policy']) there."
        )

    def step(self) -> tuple[int, dict[int, dict[str, float]]]:
        """Steps every environment once. Returns the number of steps, and the episodes that ended by environment."""
        outcome = self.rollout.step()
        if self._client.stamped + self.rollout.held_items >= self._goal:
            self.rollout.write_held()
        if not self.is_due:
            self._client.push()
        return outcome


class LocalRollouts:
    """On-policy experience from an actor in the learner's own process."""

    def __init__(self, trainer: Trainer, client: FreshClient, actor: OnPolicyActor) -> None:
        self._trainer = trainer
        self._client = client
        self._actor = actor
        self._rollouts = Rollouts(trainer, client, self._ask)
        self._is_asked = False

    def _ask(self, request: RolloutRequest) -> None:
        self._actor.begin(self._trainer.learner.current_weights(), request)
        self._is_asked = True

    def state(self) -> pacing.State:
        """A rollout that the run's last step leaves incomplete is not learned from."""
        counters = self._trainer.counters
        if counters.stopped_early:
            return pacing.State(stopped_early=True)
        if self._rollouts.has_data():
            return pacing.State(is_update_due=True, has_data=True)
        is_written = self._is_asked and not self._actor.is_due
        return pacing.State(
            has_all_steps=counters.has_all_steps, is_update_due=is_written or not self._rollouts.is_open
        )

    def act(self) -> None:
        """Steps the environments once, and logs the episodes that end."""
        trainer = self._trainer
        trainer.phases.enter(status.ACTING)
        steps, episodes = self._actor.step()
        trainer.counters.actor_steps += steps
        for episode in episodes.values():
            trainer.metrics.write_episode(episode)

    def wait(self, state: pacing.State) -> None:
        """Waits a moment for the items to come through the table."""
        self._trainer.phases.enter(status.WAITING)
        self._client.push(_POLL_SECONDS)
        self._rollouts.wait(_POLL_SECONDS)
        self._is_asked &= self._rollouts.is_open

    def note_update(self) -> None:
        """Nothing: the dataset says when it needs more."""

    def discard(self, state: pacing.State) -> None:
        """Nothing: no table is ever called blocked."""
