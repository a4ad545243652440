"""The pacing decision, over every state that it can be given."""

import itertools

import pytest

from acmekit.training.pacing import Decision, State, decide

CHOICES = {name: ((), ("table",)) if name in ("blocked", "starved") else (False, True) for name in State._fields}
STATES = [State(*values) for values in itertools.product(*CHOICES.values())]


def states_that_lead_to(decision):
    found = [state for state in STATES if decide(state) is decision]
    assert found
    return found


@pytest.mark.parametrize(
    ("state", "decision"),
    [
        (State(), Decision.ACT),
        (State(has_data=True), Decision.ACT),
        (State(is_writing=True), Decision.WAIT),
        (State(is_update_due=True), Decision.WAIT),
        (State(is_update_due=True, has_data=True), Decision.LEARN),
        (State(is_update_due=True, starved=["a"]), Decision.ACT),
        (State(blocked=["a"], has_data=True), Decision.LEARN),
        (State(blocked=["a"], has_data=True, is_unread=True), Decision.DISCARD),
        (State(blocked=["a"], starved=["b"]), Decision.WAIT),
        (State(blocked=["a"], starved=["b"], is_out_of_patience=True), Decision.DISCARD),
        (State(has_all_steps=True), Decision.FINISH),
        (State(has_all_steps=True, is_update_due=True, has_data=True), Decision.LEARN),
        (State(has_all_steps=True, is_update_due=True, starved=["a"]), Decision.FINISH),
        (State(stopped_early=True, is_update_due=True, has_data=True), Decision.FINISH),
    ],
)
def test_worked_decisions(state, decision):
    assert decide(state) is decision


def test_the_learner_steps_only_on_data_that_has_arrived():
    assert all(state.has_data for state in states_that_lead_to(Decision.LEARN))


def test_the_actor_never_steps_past_the_budget_or_into_a_blocked_table():
    for state in states_that_lead_to(Decision.ACT):
        assert not (state.has_all_steps or state.stopped_early or state.blocked or state.is_writing)


def test_samples_are_thrown_away_only_when_learning_cannot_free_a_blocked_table():
    for state in states_that_lead_to(Decision.DISCARD):
        assert state.blocked
        assert state.is_unread or (state.starved and state.is_out_of_patience and not state.has_data)


def test_the_loop_waits_only_for_something_that_is_on_its_way():
    for state in states_that_lead_to(Decision.WAIT):
        is_data_coming = not state.has_data and not state.starved
        is_timer_running = state.blocked and not state.is_out_of_patience
        assert state.is_writing or is_data_coming or is_timer_running


def test_a_run_finishes_only_with_all_its_steps_written_or_when_it_is_stopped_early():
    for state in states_that_lead_to(Decision.FINISH):
        assert state.stopped_early or (state.has_all_steps and not state.is_writing and not state.blocked)
