"""Decides whether one process acts or learns next, so that it holds the table's ratio and never deadlocks.

`decide` is a pure function of a `State`, which a `Pacer` measures. Writes never wait for a limiter here: what it
refuses stays in the client, and the process learns until that is let in. docs/architecture.md has the full argument.
"""

import enum
import functools
import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

from acmekit.replay import ReplayClient, TableInfo
from acmekit.runs import status
from acmekit.system.threads import Worker
from acmekit.training.host_learner import HostLearner
from acmekit.training.rollout import RolloutWorker
from acmekit.training.run import Run

_log = logging.getLogger(__name__)

_POLL_SECONDS = 0.002
_READER_SECONDS = 0.01
_LAST_CHANCE_SECONDS = 0.01
# How long a table may block inserts, with nobody drawing from it, before its samples are thrown away.
_PATIENCE_SECONDS = 1.0
_PATIENCE_LEARNER_STEPS = 200


class Decision(enum.Enum):
    """One turn of the training loop."""

    ACT = enum.auto()
    LEARN = enum.auto()
    WAIT = enum.auto()
    DISCARD = enum.auto()
    """Throw samples away, so that the blocked tables take inserts again."""
    FINISH = enum.auto()


class State(NamedTuple):
    """All that a decision depends on."""

    stopped_early: bool = False
    has_all_steps: bool = False
    is_writing: bool = False
    """An adder has not yet returned from a write."""
    is_update_due: bool = False
    """The experience so far calls for another step of the learner."""
    has_data: bool = False
    """The learner's next step would not have to wait."""
    blocked: Sequence[str] = ()
    """The tables whose limiters refuse items that are waiting to be inserted."""
    starved: Sequence[str] = ()
    """The tables that can give no sample until there is more experience."""
    is_unread: bool = False
    """The learner's steps draw nothing from the blocked tables."""
    is_out_of_patience: bool = False
    """The blocked tables have stayed so for longer than a slow reader would explain."""


def decide(state: State) -> Decision:
    """What to do next."""
    if state.stopped_early:  # At once, so that the run ends with the weights that were evaluated.
        return Decision.FINISH
    if not (state.is_update_due or state.blocked):
        return _turn_to_acting(state)
    if state.blocked and state.is_unread:
        return Decision.DISCARD
    if state.has_data:
        return Decision.LEARN
    if state.starved and not state.blocked:
        return _turn_to_acting(state)
    if state.starved and state.is_out_of_patience:
        return Decision.DISCARD
    return Decision.WAIT


def _turn_to_acting(state: State) -> Decision:
    if state.is_writing:
        return Decision.WAIT
    return Decision.FINISH if state.has_all_steps else Decision.ACT


_KEEP_ACTING = State()


class Pacer:
    """Follows the actor, the tables and the learner of one process, and says what `State` they are in.

    `tables` describes the tables before anything was read or written, with the experience table first.
    """

    def __init__(
        self, run: Run, learner: HostLearner, rollout: RolloutWorker, client: ReplayClient, tables: Sequence[TableInfo]
    ) -> None:
        self._run = run
        self._learner = learner
        self._rollout = rollout
        self._client = client

        self._tables = {table.name: table for table in tables}
        """Each table as it was last seen."""
        self._initial_inserts = {table.name: table.inserts for table in tables}
        self._experience_table = tables[0].name
        self._consumed = tables[0].samples
        """The items that the learner has taken. The table's own count includes those that were prefetched."""
        self._batch_size = 1
        """The items in the learner's latest super-batch."""
        self._steps_without_update = 0
        """Steps of the whole batch of environments. Without a ratio, each calls for one update."""
        self._has_acted = False
        self._is_holding = False
        """Whether the adders hold back items, which are too few to call for an update."""

        self._moved_at = time.monotonic()
        """When the actor last stepped, or a blocked table was last read."""
        self._learner_steps_since_move = 0
        self._patience = 0.0 if client.is_local else _PATIENCE_SECONDS
        self._unread: set[str] = set()
        self._discarders: dict[str, Worker] = {}

    def state(self) -> State:
        """How things stand. It looks no further than the decision needs, since asking for data draws samples."""
        run = self._run
        if run.progress.stopped_early or not self._has_acted:
            return State(run.progress.stopped_early, run.has_all_steps)
        if self._is_holding:
            return _KEEP_ACTING
        blocked = self._blocked_tables()
        is_due = self._is_update_due()
        if not (blocked or is_due):
            return State(has_all_steps=run.has_all_steps, is_writing=self._rollout.is_writing())
        if blocked and (self._learner_steps_since_move > _PATIENCE_LEARNER_STEPS or self._unread.issuperset(blocked)):
            return State(blocked=blocked, is_unread=True)
        if self._learner.has_data(_READER_SECONDS if self._is_reader_busy() else 0.0):
            return self._state_with_data()
        return self._state_without_data(blocked, is_due)

    def _is_reader_busy(self) -> bool:
        """Whether a server, as last seen, allows the next batch, so that further calls would only slow the read."""
        if self._client.is_local or not all(table.can_sample() for table in self._tables.values()):
            return False
        table = self._tables[self._experience_table]
        return table.rate_limiter.samples_allowed(table.size, table.inserts, self._consumed) >= self._batch_size

    def _state_with_data(self) -> State:
        # The size of a super-batch is known only now, and drawing it may have unblocked a table.
        self._batch_size = self._learner.next_batch_size()
        return State(
            has_all_steps=self._run.has_all_steps,
            blocked=self._blocked_tables(),
            is_update_due=self._is_update_due(),
            is_writing=self._rollout.is_writing(),
            has_data=True,
        )

    def _state_without_data(self, blocked: list[str], is_due: bool) -> State:
        self._run.clock.enter(status.WAITING)
        self._client.push()
        self._refresh_tables()
        starved = [name for name, table in self._tables.items() if self._is_starved(table)]
        is_out_of_patience = False
        if starved:
            blocked = self._blocked_tables()
            if blocked and time.monotonic() - self._moved_at > self._patience:
                is_out_of_patience = not self._learner.has_data(_LAST_CHANCE_SECONDS)
        return State(
            has_all_steps=self._run.has_all_steps,
            is_writing=self._rollout.is_writing(),
            is_update_due=is_due,
            blocked=blocked,
            starved=starved,
            is_out_of_patience=is_out_of_patience,
        )

    def after_acting(self) -> None:
        """Counts a step of the environments. The adders then write their items, if those call for an update."""
        rollout, has_all_steps = self._rollout, self._run.has_all_steps
        if has_all_steps:
            rollout.write_unfinished_episodes()
        # Updates that could not be made for want of data are not made up for later.
        self._steps_without_update = min(self._steps_without_update, self._learner.updates_per_step) + 1
        # The first step is written at once, so that items which do not fit their table are refused at once.
        may_hold = rollout.writes_in_chunks and self._has_acted and not has_all_steps
        self._is_holding = may_hold and not self._is_update_due(rollout.held_items)
        if not self._is_holding:
            rollout.write_held()
        self._has_acted = True
        self._note_movement()

    def after_learning(self) -> None:
        """Counts the super-batch that the learner has taken."""
        self._consumed += self._batch_size
        self._steps_without_update = max(0, self._steps_without_update - self._learner.updates_per_step)
        self._learner_steps_since_move += 1

    def wait(self, state: State) -> None:
        """Waits a moment for the learner's data or, if it needs none, for the adders."""
        if state.is_update_due or state.blocked:
            self._learner.has_data(_POLL_SECONDS)
        else:
            self._rollout.is_writing(_POLL_SECONDS)

    def discard(self, state: State) -> None:
        """Draws as many samples from each blocked table as let its waiting items in, with a warning the first time."""
        if state.is_unread:
            self._unread.update(state.blocked)
            reason = "the learner does not read it"
        else:
            self._patience = 0.0
            reason = f"the learner waits for table {state.starved[0]!r}"
        self._client.push()
        for name in state.blocked:
            if name not in self._discarders:
                self._discarders[name] = Worker()
                _log.warning(
                    f"table {name!r} blocks inserts while {reason}, so some of its samples are thrown away. "
                    "Give the tables ratios and minimum sizes that agree."
                )
            if self._discarders[name].wait(_POLL_SECONDS):
                self._discard_from(name)

    def _discard_from(self, name: str) -> None:
        self._refresh_tables()
        table = self._tables[name]
        count = table.rate_limiter.samples_to_admit(max(1, self._waiting_items(table)), table.inserts, table.samples)
        if count <= 0 or not table.can_sample():
            return
        if self._client.is_local:
            self._client.discard(name, count)
        else:  # Another reader may take the samples first, and this call would then wait for more.
            self._discarders[name].submit(functools.partial(self._client.discard, name, count))

    def _is_update_due(self, held_items: int = 0) -> bool:
        table = self._tables[self._experience_table]
        written = table.inserts + self._waiting_items(table) + held_items
        if written < table.min_size:
            self._steps_without_update = 0
            return False
        limiter = table.rate_limiter
        if limiter.has_ratio:
            return limiter.samples_owed(written, self._consumed) >= self._batch_size
        return self._steps_without_update >= self._learner.updates_per_step

    def _waiting_items(self, table: TableInfo) -> int:
        """The items that the client was given, and that the table had not taken when it was last seen."""
        return max(0, self._initial_inserts[table.name] + self._client.written[table.name] - table.inserts)

    def _blocked_tables(self) -> list[str]:
        # Counts that are out of date err towards blocking, so new ones are asked for only when they say so.
        if not (self._rollout.has_foreign_adder or any(map(self._is_blocked, self._tables.values()))):
            return []
        self._refresh_tables()
        return [name for name, table in self._tables.items() if self._is_blocked(table)]

    def _is_blocked(self, table: TableInfo) -> bool:
        waiting = self._waiting_items(table)
        if not waiting and self._rollout.is_writing():
            waiting = 1
        return waiting > 0 and table.has_ratio and not table.can_insert(waiting)

    def _is_starved(self, table: TableInfo) -> bool:
        is_filling = self._waiting_items(table) > 0 and table.can_insert()
        return not (table.can_sample() or is_filling)

    def _refresh_tables(self) -> None:
        current = self._client.tables()
        for name, old in self._tables.items():
            if current[name].samples != old.samples and self._is_blocked(old):
                self._note_movement()
            self._tables[name] = current[name]

    def _note_movement(self) -> None:
        self._moved_at = time.monotonic()
        self._learner_steps_since_move = 0

    def close(self) -> None:
        """Writes the items that the adders hold, so that a snapshot of replay has them however the run ends."""
        try:
            self._rollout.write_held()
        finally:
            for discarder in self._discarders.values():
                discarder.close()
