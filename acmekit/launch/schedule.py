"""Decides when one process learns and when it acts, so that it holds the ratio and neither side waits for ever.

Writes never block: what a limiter refuses waits in the writer, and the process learns until it is let in. The
learner steps only on data that has arrived. docs/architecture.md has the argument.
"""

import collections
import dataclasses
import logging
import math
import time
from collections.abc import Sequence

from acmekit.launch import pace
from acmekit.launch.acting import Acting
from acmekit.launch.trainer import Trainer
from acmekit.replay import TableInfo
from acmekit.replay.worker import Worker

_log = logging.getLogger(__name__)

_POLL_SECONDS = 0.002
# How long a table may block inserts, with nobody drawing from it, before its samples are thrown away.
_PATIENCE_SECONDS = 1.0
_PATIENCE_STEPS = 200


class Schedule:
    """`initial` describes the tables before anything was read or written, with the experience table first."""

    def __init__(self, trainer: Trainer, acting: Acting, initial: Sequence[TableInfo]) -> None:
        self._trainer, self._acting, self._client = trainer, acting, trainer.client
        self._tables = {table.name: table for table in initial}
        self._inserts_before = {table.name: table.inserts for table in initial}
        self._main = initial[0].name
        self._consumed = initial[0].samples
        self._element = 1
        self._batches = 0
        self._quiet_since, self._quiet_steps = time.monotonic(), 0
        self._patience = 0.0 if self._client.is_local else _PATIENCE_SECONDS
        self._unread: set[str] = set()
        self._discarders: dict[str, Worker] = collections.defaultdict(lambda: Worker(self._client.is_local))

    def catch_up(self) -> None:
        """Learns as much as the experience so far calls for. Call it after each batch of environment steps."""
        self._batches += 1
        self._quiet_since, self._quiet_steps = time.monotonic(), 0
        while True:
            self._trainer.tick()
            if self._trainer.stopped_early:  # With the weights that were evaluated.
                return
            blocked = self._blocked()
            if not blocked and not self._is_due():
                if self._acting.writing.wait(_POLL_SECONDS):
                    return
            elif blocked and (self._quiet_steps > _PATIENCE_STEPS or self._unread >= set(blocked)):
                self._unread.update(blocked)
                self._discard(blocked, "the learner does not read it")
            elif self._trainer.ready():
                self._learn()
            elif not self._await_data():
                return

    def _await_data(self) -> bool:
        """False when only more acting can bring data."""
        self._trainer.doing = pace.WAITING
        self._client.push()
        self._refresh()
        if starved := [table.name for table in self._tables.values() if self._is_starved(table)]:
            blocked = self._blocked()
            if not blocked and self._acting.writing.wait():
                self._batches = min(self._batches, self._trainer.updates_per_step)
                return False
            if blocked and time.monotonic() - self._quiet_since > self._patience and not self._trainer.ready(0.01):
                self._patience = 0.0
                self._discard(blocked, f"the learner waits for table {starved[0]!r}")
                return True
        self._trainer.ready(_POLL_SECONDS)
        return True

    def _learn(self) -> None:
        try:
            self._element = len(self._trainer.dataset.peek().info.key)
        except (AttributeError, TypeError, StopIteration):  # No sample info: the limiter alone sets the pace.
            self._element = 0
        if self._blocked() or self._is_due():  # The size of an element is known only now.
            self._trainer.learn()
            self._consumed += self._element
            self._batches = max(0, self._batches - self._trainer.updates_per_step)
            self._quiet_steps += 1

    def _is_due(self) -> bool:
        table = self._tables[self._main]
        beyond_minimum = self._written(table) - table.min_size + 1
        if beyond_minimum <= 0:
            self._batches = 0
            return False
        if not table.has_ratio:
            return self._batches >= self._trainer.updates_per_step
        return beyond_minimum * table.samples_per_insert - self._consumed >= self._element

    def _written(self, table: TableInfo) -> int:
        return max(table.inserts, self._inserts_before[table.name] + self._client.written[table.name])

    def _blocked(self) -> list[str]:
        """The tables whose limiters refuse items that are waiting."""
        if not self._acting.has_own_adder or any(map(self._refuses, self._tables.values())):
            self._refresh()  # Counts that are out of date err towards blocking, so they are asked for only then.
            return [table.name for table in self._tables.values() if self._refuses(table)]
        return []

    def _refuses(self, table: TableInfo) -> bool:
        if not table.has_ratio:
            return False
        waiting = self._written(table) - table.inserts
        if not self._acting.has_own_adder and not self._acting.writing.wait():
            waiting = max(waiting, 1)
        return waiting > 0 and not table.can_insert(waiting)

    def _is_starved(self, table: TableInfo) -> bool:
        return not table.can_sample() and not (self._written(table) > table.inserts and table.can_insert())

    def _refresh(self) -> None:
        current = self._client.tables()
        for name, old in self._tables.items():
            if current[name].samples != old.samples and self._refuses(old):
                self._quiet_since, self._quiet_steps = time.monotonic(), 0
            self._tables[name] = current[name]

    def _discard(self, blocked: list[str], reason: str) -> None:
        self._client.push()
        for name in blocked:
            if name not in self._discarders:
                _log.warning(
                    f"table {name!r} blocks inserts while {reason}, so some of its samples are thrown away. "
                    "Give the tables ratios and minimum sizes that agree."
                )
            if self._discarders[name].wait(_POLL_SECONDS):
                self._refresh()
                table = self._tables[name]
                wanted = dataclasses.replace(table, inserts=max(self._written(table), table.inserts + 1))
                count = min(math.ceil(wanted.diff - table.max_diff), math.floor(table.diff - table.min_diff))
                if count > 0 and table.can_sample():
                    self._discarders[name].submit(self._client.discard, name, count)

    def close(self) -> None:
        for discarder in self._discarders.values():
            discarder.close()
