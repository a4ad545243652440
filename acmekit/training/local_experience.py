"""Experience from an actor in the learner's own process.

Writes never wait for a limiter here: what it refuses stays in the client, and the process learns until it is let in.
"""

import functools
import logging
import time
from collections.abc import Sequence

from acmekit import replay
from acmekit.runs import status
from acmekit.system.threads import Worker
from acmekit.training import pacing
from acmekit.training.rollout import RolloutWorker
from acmekit.training.trainer import Trainer

_log = logging.getLogger(__name__)

_POLL_SECONDS = 0.002
_READER_SECONDS = 0.01
_LAST_CHANCE_SECONDS = 0.01
# How long a table may block inserts, with nobody drawing from it, before its samples are thrown away.
_PATIENCE_SECONDS = 1.0
_PATIENCE_STEPS = 200
_KEEP_ACTING = pacing.State()


class LocalExperience:
    """Runs a rollout worker, and measures what the pacing decision needs to know.

    `initial` describes the tables before anything was read or written, with the experience table first.
    """

    def __init__(
        self, trainer: Trainer, rollout: RolloutWorker, client: replay.ReplayClient, initial: Sequence[replay.TableInfo]
    ) -> None:
        self._counters = trainer.counters
        self._metrics = trainer.metrics
        self._phases = trainer.phases
        self._learner = trainer.learner
        self._rollout = rollout
        self._client = client

        self._tables = {table.name: table for table in initial}
        """Each table as it was last seen."""
        self._initial_inserts = {table.name: table.inserts for table in initial}
        self._experience_table = initial[0].name
        self._consumed = initial[0].samples
        """The items that the learner has taken. The table's own count includes those that were read ahead."""
        self._element_size = 1
        self._unlearned_batches = 0
        """The batches of environment steps that have had no update. Without a ratio, each calls for one."""
        self._has_acted = False
        self._is_holding = False
        """Whether the adders hold back items, which are too few to call for an update."""

        self._quiet_since = time.monotonic()
        """When the actor last stepped, or a blocked table was last read."""
        self._quiet_steps = 0
        """The learner's steps since then."""
        self._patience = 0.0 if client.is_local else _PATIENCE_SECONDS
        self._unread: set[str] = set()
        self._discarders: dict[str, Worker] = {}

    def state(self) -> pacing.State:
        """How things stand. It looks no further than the decision needs, since asking for data draws samples."""
        counters = self._counters
        if counters.stopped_early or not self._has_acted:
            return pacing.State(counters.stopped_early, counters.has_all_steps)
        if self._is_holding:
            return _KEEP_ACTING
        blocked = self._blocked_tables()
        is_due = self._is_update_due()
        if not (blocked or is_due):
            return pacing.State(has_all_steps=counters.has_all_steps, is_writing=self._rollout.is_writing())
        if blocked and (self._quiet_steps > _PATIENCE_STEPS or self._unread.issuperset(blocked)):
            return pacing.State(blocked=blocked, is_unread=True)
        if self._learner.has_data(_READER_SECONDS if self._is_reader_busy() else 0.0):
            return self._state_with_data()
        return self._state_without_data(blocked, is_due)

    def _is_reader_busy(self) -> bool:
        """Whether a server, as last seen, allows the next element, so that further calls would only slow the read."""
        if self._client.is_local or not all(table.can_sample() for table in self._tables.values()):
            return False
        table = self._tables[self._experience_table]
        return table.rate_limiter.samples_allowed(table.size, table.inserts, self._consumed) >= self._element_size

    def _state_with_data(self) -> pacing.State:
        # The size of an element is known only now, and drawing it may have unblocked a table.
        self._element_size = self._learner.next_element_size()
        return pacing.State(
            has_all_steps=self._counters.has_all_steps,
            blocked=self._blocked_tables(),
            is_update_due=self._is_update_due(),
            is_writing=self._rollout.is_writing(),
            has_data=True,
        )

    def _state_without_data(self, blocked: list[str], is_due: bool) -> pacing.State:
        self._phases.enter(status.WAITING)
        self._client.push()
        self._refresh()
        starved = [name for name, table in self._tables.items() if pacing.is_starved(table, self._waiting(table))]
        is_out_of_patience = False
        if starved:
            blocked = self._blocked_tables()
            if blocked and time.monotonic() - self._quiet_since > self._patience:
                is_out_of_patience = not self._learner.has_data(_LAST_CHANCE_SECONDS)
        return pacing.State(
            has_all_steps=self._counters.has_all_steps,
            is_writing=self._rollout.is_writing(),
            is_update_due=is_due,
            blocked=blocked,
            starved=starved,
            is_out_of_patience=is_out_of_patience,
        )

    def act(self) -> None:
        """Steps the environments once, and logs the episodes that end."""
        self._phases.enter(status.ACTING)
        steps, episodes = self._rollout.step()
        self._counters.actor_steps += steps
        for episode in episodes.values():
            self._metrics.write_episode(episode, self._learner.counts())
        if self._counters.has_all_steps:
            self._rollout.write_the_rest()
        # Updates that could not be made for want of data are not made up for later.
        self._unlearned_batches = min(self._unlearned_batches, self._learner.updates_per_step) + 1
        # The first step is written at once, so that items which do not fit their table are refused at once.
        may_hold = self._rollout.writes_in_chunks and self._has_acted and not self._counters.has_all_steps
        self._is_holding = may_hold and not self._is_update_due(self._rollout.held_items)
        if not self._is_holding:
            self._rollout.write_held()
        self._has_acted = True
        self._end_quiet()

    def note_update(self) -> None:
        """Counts the element that the learner has taken."""
        self._consumed += self._element_size
        self._unlearned_batches = max(0, self._unlearned_batches - self._learner.updates_per_step)
        self._quiet_steps += 1

    def wait(self, state: pacing.State) -> None:
        """Waits a moment for the learner's data or, if it needs none, for the adders."""
        if state.is_update_due or state.blocked:
            self._learner.has_data(_POLL_SECONDS)
        else:
            self._rollout.is_writing(_POLL_SECONDS)

    def discard(self, state: pacing.State) -> None:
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
        self._refresh()
        table = self._tables[name]
        count = table.rate_limiter.samples_to_admit(max(1, self._waiting(table)), table.inserts, table.samples)
        if count <= 0 or not table.can_sample():
            return
        if self._client.is_local:
            self._client.discard(name, count)
        else:  # Another reader may take the samples first, and this call would then wait for more.
            self._discarders[name].submit(functools.partial(self._client.discard, name, count))

    def _is_update_due(self, held: int = 0) -> bool:
        table = self._tables[self._experience_table]
        written = table.inserts + self._waiting(table) + held
        if written < table.min_size:
            self._unlearned_batches = 0
            return False
        limiter = table.rate_limiter
        if limiter.has_ratio:
            return limiter.samples_owed(written, self._consumed) >= self._element_size
        return self._unlearned_batches >= self._learner.updates_per_step

    def _waiting(self, table: replay.TableInfo) -> int:
        """The items that the client was given, and that the table had not taken when it was last seen."""
        return max(0, self._initial_inserts[table.name] + self._client.written[table.name] - table.inserts)

    def _blocked_tables(self) -> list[str]:
        # Counts that are out of date err towards blocking, so new ones are asked for only when they say so.
        if not (self._rollout.has_foreign_adder or any(map(self._is_blocked, self._tables.values()))):
            return []
        self._refresh()
        return [name for name, table in self._tables.items() if self._is_blocked(table)]

    def _is_blocked(self, table: replay.TableInfo) -> bool:
        waiting = self._waiting(table)
        if not waiting and self._rollout.is_writing():
            waiting = 1
        return pacing.is_blocked(table, waiting)

    def _refresh(self) -> None:
        current = self._client.tables()
        for name, old in self._tables.items():
            if current[name].samples != old.samples and self._is_blocked(old):
                self._end_quiet()
            self._tables[name] = current[name]

    def _end_quiet(self) -> None:
        self._quiet_since = time.monotonic()
        self._quiet_steps = 0

    def close(self) -> None:
        """Ends the threads that discard."""
        for discarder in self._discarders.values():
            discarder.close()
