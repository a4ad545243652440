"""Typed messages over the control plane of each engine's real server."""

import concurrent.futures
import contextlib

import numpy as np
import pytest
from helpers import FIXTURES, SERVERS, wait_until

from acmekit import replay
from acmekit.distributed import control, messages
from acmekit.distributed.connection import ServedConnection
from acmekit.distributed.control_tables import TableTransport, make_control_table
from acmekit.replay.served.link import Endpoint
from acmekit.replay.served.server import MemoryServer
from acmekit.runs import RunDirectory
from acmekit.runs.config import RunConfig
from acmekit.runs.identity import Identity
from acmekit.runs.options import RunOptions
from acmekit.system.stopping import Stop
from acmekit.training.weights import HeldVariables
from acmekit.types import Counts


@pytest.fixture(params=SERVERS)
def connect(request):
    """A function that gives a new access to the channels of a lockstep run."""
    names = control.channel_names(RunOptions(launcher="processes", lockstep=True))
    with contextlib.ExitStack() as stack:
        if request.param == "reverb":
            server = stack.enter_context(replay.Server([make_control_table(name) for name in names]))
            yield lambda: control.ControlPlane(TableTransport(server.client(), 0.01))
        else:
            server = stack.enter_context(MemoryServer(replay.MemoryClient([]), list(map(control.spec_of, names))))
            endpoint = server.endpoint if request.param == "beside" else Endpoint(server.endpoint.address)
            connection = ServedConnection(endpoint, Stop())
            yield stack.enter_context(contextlib.closing(connection)).control_plane


@pytest.fixture
def plane(connect):
    return connect()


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


def test_weights_travel_to_each_actor_only_when_they_have_changed(connect):
    learner, actors = connect(), [connect(), connect()]
    for version in (1, 2):
        assert not any(actor.news([control.VARIABLES], 0.05) for actor in actors)
        learner.send(control.VARIABLES, weights(version))
        for actor in actors:
            assert_is_version(actor.news([control.STATUS, control.VARIABLES], 20)[control.VARIABLES], version)
    assert learner.traffic()[control.VARIABLES.name] == control.Traffic(held=1, sent=2, received=4)


def test_in_lockstep_the_learner_waits_until_the_version_before_is_taken(connect):
    learner, actor, channel = connect(), connect(), control.lockstep_channel(0)
    learner.send(channel, weights(1))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        sending = pool.submit(learner.send, channel, weights(2))
        is_held_up = not concurrent.futures.wait([sending], 0.2).done
        for version in (1, 2):
            assert_is_version(wait_until(lambda: actor.news([channel], 1))[channel], version)
    assert is_held_up
