"""Typed messages over the control plane of each engine's real server."""

import concurrent.futures
import contextlib
import threading

import chex
import numpy as np
import pytest
from helpers import FIXTURES, SERVERS, wait_until

from acmekit import RunError, replay
from acmekit.launch import control
from acmekit.launch.control import messages
from acmekit.launch.control.addresses import AddressResolver
from acmekit.launch.control.connection import ServedConnection, while_connected
from acmekit.launch.control.plane import ReverbControlPlane
from acmekit.replay.served.link import Endpoint
from acmekit.replay.served.server import MemoryServer
from acmekit.runs import RunDirectory, channels
from acmekit.runs.options import RunOptions
from acmekit.runs.record import RunRecord
from acmekit.system.stopping import Stop
from acmekit.training.weights import PolicySnapshot
from acmekit.types import Counts


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.stack] if name == "reverb" else []) for name in SERVERS])
def connect(request):
    """A function that gives a new access to the channels of a lockstep run."""
    names = channels.channel_names(RunOptions(launcher="processes", lockstep=True))
    with contextlib.ExitStack() as stack:
        if request.param == "reverb":
            server = stack.enter_context(replay.Server([channels.make_control_table(name) for name in names]))
            yield lambda: ReverbControlPlane(server.client(), 0.01)
        else:
            server = stack.enter_context(MemoryServer(replay.MemoryClient([]), list(map(channels.spec_of, names))))
            endpoint = server.endpoint if request.param == "beside" else Endpoint(server.endpoint.address)
            connection = ServedConnection(endpoint, Stop())
            yield stack.enter_context(contextlib.closing(connection)).control_plane


@pytest.fixture
def plane(connect):
    return connect()


def weights(version):
    return PolicySnapshot({"q": {"w": np.full((2, 3), version, np.float32)}}, Counts(2**40, version))


def assert_is_version(received, version):
    assert received.counts() == Counts(2**40, version)
    np.testing.assert_array_equal(received.policy["q"]["w"], weights(version).policy["q"]["w"], strict=True)


def test_only_the_newest_weights_are_kept_and_they_can_be_read_again(plane):
    for version in (1, 2):
        plane.send(control.VARIABLES, weights(version))
    for _ in range(2):
        assert_is_version(plane.receive(control.VARIABLES), 2)
    wait_until(lambda: plane.traffic()[control.VARIABLES.name] == control.Traffic(held=1, sent=2, received=2))


def test_weights_to_evaluate_replace_unread_ones_and_are_read_once(plane):
    for version in (1, 2):
        plane.send(control.EVALUATION, weights(version))
    assert_is_version(plane.receive(control.EVALUATION), 2)
    wait_until(lambda: plane.traffic()[control.EVALUATION.name].held == 0)


def test_reports_of_both_kinds_arrive_whole_and_in_order(plane):
    report = messages.ActorReport("a1", 3, 100, 10, [{"episode_return": -1.5}], 8, 2, 0.25, 0.5, "stepping")
    plane.send(control.REPORTS, report)
    plane.send(control.REPORTS, messages.EvaluationReport({"return_mean": 4.0}, weights(8)))
    first, second = plane.receive_many(control.REPORTS, 2)
    assert first == report
    assert second.result == {"return_mean": 4.0}
    assert_is_version(second.weights, 8)


def test_the_status_says_which_run_it_is_and_how_many_steps_are_left(plane):
    record = RunRecord.read(RunDirectory(FIXTURES / "dqn")).shareable()
    status = messages.RunStatus(record, record.steps - 7, {"a1": 5}, {"priority_table": 2.5}, stopped_early=False)
    plane.send(control.STATUS, status)
    received = plane.receive(control.STATUS)
    assert received == status
    assert received.steps_left == 7


def test_weights_travel_to_each_actor_only_when_they_have_changed(connect):
    learner, actors = connect(), [connect(), connect()]
    for version in (1, 2):
        assert not any(actor.poll([control.VARIABLES], 0.05) for actor in actors)
        learner.send(control.VARIABLES, weights(version))
        for actor in actors:
            assert_is_version(actor.poll([control.STATUS, control.VARIABLES], 120)[control.VARIABLES], version)
    wait_until(lambda: learner.traffic()[control.VARIABLES.name] == control.Traffic(held=1, sent=2, received=4))


def test_in_lockstep_the_learner_waits_until_the_version_before_is_taken(connect):
    learner, actor, channel = connect(), connect(), control.lockstep_channel(0)
    learner.send(channel, weights(1))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        sending = pool.submit(learner.send, channel, weights(2))
        is_held_up = not concurrent.futures.wait([sending], 0.2).done
        for version in (1, 2):
            assert_is_version(wait_until(lambda: actor.poll([channel], 1))[channel], version)
    assert is_held_up


def server_of(*served, tables=()):
    return MemoryServer(replay.MemoryClient(tables), [channels.spec_of(channel.name) for channel in served])


def connection_to(server):
    """A connection over the server's socket, as another process has."""
    return contextlib.closing(ServedConnection(Endpoint(server.endpoint.address), Stop()))


def test_a_learner_in_lockstep_gives_up_on_an_actor_that_never_reads():
    channel = control.lockstep_channel(0)
    with server_of(channel) as server, connection_to(server) as connection:
        plane = connection.control_plane()
        plane.send(channel, weights(1))
        with pytest.raises(RunError, match=r"waited 0\.2 s for actor 0"), connection.limited(0.2, "actor 0"):
            plane.send(channel, weights(2))


def test_a_node_whose_server_has_gone_waits_for_it_and_then_gives_up_with_its_address(caplog):
    with contextlib.ExitStack() as serving:
        address = serving.enter_context(server_of(control.STATUS)).endpoint.address

        def work(connection):
            plane = connection.control_plane()
            serving.close()
            plane.receive(control.STATUS)

        with pytest.raises(RunError, match=f"{address} did not answer within 0.2 s"):
            while_connected(AddressResolver(120, (address,), reconnect_seconds=0.2), Stop(), work)
    assert caplog.text.count("to connect again") == 1


@pytest.mark.skipif(replay.has_reverb(), reason="a reverb.Table takes no dataclass as its signature")
def test_the_learners_samples_have_the_classes_of_its_signatures():
    @chex.dataclass
    class Item:
        x: object

    table = replay.recipes.queue("t", 9, Item(x=np.int64(0)))
    with server_of(tables=[table]) as server, connection_to(server) as connection:
        connection.replay_client().add_batch("t", Item(x=np.array([4])))
        assert next(connection.learner_client([table]).dataset("t", 1)).data.x.tolist() == [4]


def test_256_actors_each_get_the_weights_and_are_each_heard():
    has_connected = threading.Semaphore(0)

    def act(index):
        with connection_to(server) as connection:
            plane = connection.control_plane()
            has_connected.release()
            version = plane.poll([control.VARIABLES], 120)[control.VARIABLES].taken_at.learner_steps
            report = messages.ActorReport(str(index), index, 1, 1, [], version, 1, 0.0, 0.0, "stepping")
            plane.send(control.REPORTS, report)

    with server_of(control.VARIABLES, control.REPORTS) as server, connection_to(server) as connection:
        actors = [threading.Thread(target=act, args=(index,), daemon=True) for index in range(256)]
        for actor in actors:
            actor.start()
            assert has_connected.acquire(timeout=120)
        learner = connection.control_plane()
        learner.send(control.VARIABLES, weights(7))
        reports = learner.receive_many(control.REPORTS, 256)
        for actor in actors:
            actor.join()
    assert sorted((report.actor, report.version) for report in reports) == [(index, 7) for index in range(256)]
