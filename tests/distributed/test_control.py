"""Typed messages through the control tables of a real server."""

import numpy as np
import pytest
from helpers import FIXTURES, client_of, needs_reverb

from acmekit.distributed import control, messages
from acmekit.distributed.control_tables import TableTransport, make_control_table
from acmekit.runs import RunDirectory
from acmekit.runs.config import RunConfig
from acmekit.runs.identity import Identity
from acmekit.runs.options import RunOptions
from acmekit.training.weights import HeldVariables
from acmekit.types import Counts

pytestmark = needs_reverb


@pytest.fixture
def plane():
    with client_of([make_control_table(name) for name in control.channel_names(RunOptions())]) as client:
        yield control.ControlPlane(TableTransport(client))


def weights(version):
    return HeldVariables({"q": {"w": np.full((2, 3), version, np.float32)}}, Counts(2**40, version))


def assert_is_version(received, version):
    assert received.counts() == Counts(2**40, version)
    np.testing.assert_array_equal(received.policy["q"]["w"], weights(version).policy["q"]["w"], strict=True)


def test_only_the_newest_weights_are_kept_and_they_can_be_read_again(plane):
    for version in (1, 2):
        plane.send(control.VARIABLES, weights(version))
    for _ in range(2):
        assert_is_version(plane.receive(control.VARIABLES), 2)
    assert plane.traffic()[control.VARIABLES.name] == control.Traffic(held=1, sent=2, received=2)


def test_weights_to_evaluate_replace_unread_ones_and_are_read_once(plane):
    for version in (1, 2):
        plane.send(control.EVALUATION, weights(version))
    assert_is_version(plane.receive(control.EVALUATION), 2)
    assert plane.traffic()[control.EVALUATION.name].held == 0


def test_reports_of_both_kinds_arrive_whole_and_in_order(plane):
    report = messages.ActorReport("a1", 3, 100, 10, [{"episode_return": -1.5}], 8, 2, 0.25, 0.5, "stepping")
    plane.send(control.REPORTS, report)
    plane.send(control.REPORTS, messages.EvaluationReport({"return_mean": 4.0}, weights(8)))
    first, second = plane.receive_many(control.REPORTS, 2)
    assert first == report
    assert second.result == {"return_mean": 4.0}
    assert_is_version(second.weights, 8)


def test_the_status_says_which_run_it_is_and_how_many_steps_are_left(plane):
    identity = Identity.of(RunConfig.read(RunDirectory(FIXTURES / "dqn")))
    status = messages.RunStatus(identity, identity.steps - 7, {"a1": 5}, {"priority_table": 2.5}, stopped_early=False)
    plane.send(control.STATUS, status)
    received = plane.receive(control.STATUS)
    assert received == status
    assert received.steps_left == 7
