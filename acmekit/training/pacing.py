"""Decides what the training loop does next, so that it holds the table's ratio and neither side waits for ever.

Everything here is a pure function. docs/architecture.md argues why the decisions cannot deadlock.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from acmekit.replay import TableInfo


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


def is_blocked(table: TableInfo, waiting: int) -> bool:
    """Whether a table's limiter refuses some of the items that are waiting to be inserted."""
    return waiting > 0 and table.has_ratio and not table.can_insert(waiting)


def is_starved(table: TableInfo, waiting: int) -> bool:
    """Whether a table can give no sample, and none of the waiting items is about to change that."""
    return not table.can_sample() and not (waiting > 0 and table.can_insert())
