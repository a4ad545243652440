"""The served memory engine among bad requests, strangers and clients that leave."""

import contextlib
import pickle
import socket
import threading

import msgpack
import numpy as np
import psutil
import pytest
import zmq
from helpers import queue, wait_until

from acmekit import RunError, UsageError, replay
from acmekit.replay import recipes
from acmekit.replay.addresses import ServerGone, engine_at
from acmekit.replay.served import access, wire
from acmekit.replay.served.channels import ChannelSpec, ServedChannels
from acmekit.replay.served.client import ServedClient
from acmekit.replay.served.link import Endpoint
from acmekit.replay.served.server import MemoryServer


def serve(**options):
    tables = [
        recipes.queue("t", 1000, np.int64(0)),
        queue("free"),
        recipes.queue("images", 9, np.zeros((32, 32), np.uint8)),
    ]
    return MemoryServer(replay.MemoryClient(tables), [ChannelSpec("mail", 1)], **options)


def connect(server):
    return contextlib.closing(ServedClient(Endpoint(server.endpoint.address)))


def assert_carries_on(server):
    with connect(server) as client:
        client.add_batch("t", np.array([7]))
        client.flush()
        assert client.draw("t", 5)[0].data.tolist() == [7]


@contextlib.contextmanager
def raw_socket(server):
    with zmq.Context() as context, context.socket(zmq.DEALER) as raw:
        raw.linger, raw.rcvtimeo = 0, 120_000
        raw.plain_username, raw.plain_password = b"any", access.password_of(access.token())
        raw.connect(f"tcp://{server.endpoint.address}")
        yield raw


def header(kind, *arrays, **fields):
    layouts = [(dtype, shape, None, None) for dtype, shape in arrays]
    return msgpack.packb({"protocol": wire.PROTOCOL, "id": 0, "kind": kind, "arrays": layouts, **fields})


def test_it_listens_on_loopback_and_admits_nobody_without_its_token():
    with serve() as server:
        sockets = psutil.Process().net_connections()
        assert {each.laddr.ip for each in sockets if each.laddr.port == server.port} - {"::1"} == {"127.0.0.1"}
        assert engine_at(server.endpoint.address) == "memory"
        with pytest.raises(UsageError, match=f"cannot listen on port {server.port}"):
            serve(port=server.port)
        stranger = ServedClient(Endpoint(server.endpoint.address, token="guess"))
        with contextlib.closing(stranger), pytest.raises(UsageError, match="demands a token"):
            stranger.reset("t")


def test_an_ipv6_address_works():
    if not any(each.address == "::1" for entries in psutil.net_if_addrs().values() for each in entries):
        pytest.skip("this host has no IPv6")
    with serve() as server, contextlib.closing(ServedClient(Endpoint(f"[::1]:{server.port}"))) as client:
        assert engine_at(client.address) == "memory"
        client.add_batch("t", np.array([7]))
        client.flush()
        assert client.draw("t", 5)[0].data.tolist() == [7]


@pytest.mark.parametrize(("token", "cause"), [("wrong", "refused this node's token"), ("", "has none")])
def test_a_wrong_token_is_refused(token, cause, monkeypatch, caplog):
    monkeypatch.setenv(access.TOKEN_VARIABLE, "sésame" * 100)
    with serve() as server:
        monkeypatch.setenv(access.TOKEN_VARIABLE, token)
        for _ in range(20):
            with connect(server) as client, pytest.raises(UsageError, match=f"(?s){cause}.*{access.TOKEN_VARIABLE}"):
                client.add_batch("t", np.array([1]))
        monkeypatch.setenv(access.TOKEN_VARIABLE, "sésame" * 100 + "\r\n")
        assert_carries_on(server)
    assert caplog.text.count("refused a connection from 127.0.0.1") == 1


def test_another_version_is_told_both_versions():
    with serve() as server, raw_socket(server) as raw:
        raw.send(msgpack.packb({"protocol": "acmekit 9.0, protocol 7", "id": 3, "new": "layout"}))
        reply = msgpack.unpackb(raw.recv())
        assert reply["id"] == 3 and wire.PROTOCOL in reply["error"] and "acmekit 9.0, protocol 7" in reply["error"]
        assert_carries_on(server)


def test_malformed_requests_are_refused_and_nothing_is_unpickled(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    one, pickled = np.ones(1).tobytes(), pickle.dumps(Touch())
    requests = [
        [pickled],
        [b"\x91" * 100_000],
        [msgpack.packb([1, 2])],
        [header("no such kind")],
        [header("insert", ("<f8", [1]), ("O", [1]), table="t"), one, pickled.ljust(800)],
        [header("insert", ("<f8", [1]), ("<i8", [2**40]), table="t"), one, one],
        [header("insert", ("<f8", [1]), ("<f8", [1]), table="t"), one, one],
        [header("insert", ("<f8", [1]), ("<i8", [1]), table="t"), np.array([np.nan]).tobytes(), one],
        [header("insert", ("<f8", [1]), table="t"), one],
        [header("insert", ("<f8", [1]), ("<i8", [1]), table="free"), one, one],
        [header("insert", ("<f8", [1]), ("<i8", [2]), table="t"), one, 2 * one],
        [
            header("insert", ("<f8", [1]), ("<i4", [1]), ("u1", [1, 1024]), table="images"),
            one,
            b"\1\0\0\0",
            bytes(1024),
        ],
        [header("sample", table="t", count=-1)],
        [header("sample", table="t", count=10**12)],
        [header("sample", table="none", count=1)],
        [header("signature", table="free", proposal={"leaf": [[], "object"]})],
        [header("receive", channel="mail", count="many", seen=0)],
        [header("receive", channel="mail", count=10**9, seen=0)],
        [header("send", channel="mail")],
        [header("snapshot")],
    ]
    with serve() as server, raw_socket(server) as raw:
        with socket.create_connection(("localhost", server.port)) as stranger:
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n" * 100)
        for frames in requests:
            raw.send_multipart(frames)
            assert msgpack.unpackb(raw.recv())["error"]
        assert_carries_on(server)
    assert not list(tmp_path.iterdir())


def test_a_batch_past_the_size_limit_is_split(monkeypatch):
    monkeypatch.setattr(wire, "MAX_MESSAGE_BYTES", 2000)
    with serve() as server, connect(server) as client:
        client.add_batch("t", np.arange(1000))
        assert next(client.dataset("t", 1000)).data.tolist() == list(range(1000))


def test_an_item_or_a_message_past_the_size_limit_is_refused(monkeypatch):
    monkeypatch.setattr(wire, "MAX_MESSAGE_BYTES", 2000)
    with serve() as server, connect(server) as client, raw_socket(server) as raw:
        with pytest.raises(UsageError, match=r"one item of table 'free' would take 4,032 bytes.*at most 2,000"):
            client.add_batch("free", np.zeros((1, 1000), np.float32))
        raw.send_multipart([header("send", ("u1", [3000]), channel="mail"), bytes(3000)])
        assert "at most 2,000" in msgpack.unpackb(raw.recv())["error"]
        with raw.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            raw.send(bytes(5000))  # This is not even read.
            assert monitor.poll(120_000)
            raw.disable_monitor()
        assert_carries_on(server)


def test_a_message_waits_for_the_next_receiver_if_the_first_has_gone():
    channels = ServedChannels([ChannelSpec("mail", 1)])
    with zmq.Context() as context, context.socket(zmq.ROUTER) as router, context.socket(zmq.DEALER) as dealer:
        router.router_mandatory = True
        router.rcvtimeo = dealer.rcvtimeo = 1120_000
        router.bind("inproc://mail")
        dealer.connect("inproc://mail")
        dealer.send(b"")
        present, _ = router.recv_multipart()

        def ask(peer, kind, *arrays):
            request = wire.Request(router, peer)
            request.fields, request.arrays = {"channel": "mail", "count": 1, "seen": 0}, arrays
            channels.handlers[kind](request)

        ask(b"gone", "receive")
        ask(b"gone", "send", np.uint8([5]))
        ask(present, "receive")
        header, *frames = wire.receive(dealer)
        assert wire.read_arrays(wire.read_fields(header), frames)[0].tolist() == [5]


def test_two_writers_agree_on_the_signature_of_a_table_that_declares_none():
    with serve() as server, connect(server) as first, connect(server) as second, connect(server) as reader:
        dataset = reader.dataset("free", 1)
        first.add_batch("free", {"x": np.float32([1])})
        with pytest.raises(UsageError, match="y is written but not declared"):
            second.add_batch("free", {"y": np.float32([1])})
        assert next(dataset).data == {"x": 1}


def test_what_needs_reverb_says_so():
    with serve() as server, connect(server) as client:
        with pytest.raises(UsageError, match="needs real Reverb"):
            client.add_batch("free", np.array([b"text"]))
        with pytest.raises(UsageError, match="needs real Reverb"):
            _ = client.server_address


def test_every_call_raises_once_the_server_has_gone_but_a_learner_can_finish_its_step():
    server = serve()
    with connect(server) as client:
        client.add_batch("t", np.array([1]))
        dataset = client.dataset("t", 1)
        keys = next(dataset).info.key
        server.stop()
        for _ in range(3):
            client.update_priorities("t", keys, [2.0])
        for call in (client.tables, client.snapshot, dataset.peek, lambda: client.add_batch("t", np.arange(99))):
            with pytest.raises(ServerGone, match=server.endpoint.address):
                call()
    with connect(server) as late, pytest.raises(ServerGone):
        late.tables()


def test_a_snapshot_that_cannot_be_written_raises_the_systems_error_and_the_server_carries_on(tmp_path):
    tables = replay.MemoryClient([recipes.queue("t", 9, np.int64(0))], snapshot=tmp_path / "file" / "memory.zip")
    (tmp_path / "file").touch()
    with MemoryServer(tables) as server:
        with pytest.raises(FileExistsError, match=str(tmp_path)):
            server.client().snapshot()
        assert_carries_on(server)


def test_servers_one_after_another_leave_no_threads_or_descriptors():
    threads, descriptors = set(threading.enumerate()), []
    for _ in range(6):
        with serve() as server, connect(server) as client:
            for each in (client, server.client()):
                each.add_batch("t", np.array([1]))
                each.dataset("t", 5)
        with pytest.raises(RunError, match="closed"):
            client.tables()
        descriptors.append(psutil.Process().num_fds())
    wait_until(lambda: set(threading.enumerate()) <= threads)
    wait_until(lambda: psutil.Process().num_fds() - descriptors[0] < 5)  # ZeroMQ closes them in the background.
