"""Serves the memory engine's tables, and some channels, from a thread of this process."""

import collections
import contextlib
import logging
import resource
import threading
from collections.abc import Callable, Sequence

import zmq

from acmekit.errors import UsageError
from acmekit.replay.memory.client import MemoryClient
from acmekit.replay.memory.images import Rows
from acmekit.replay.memory.table import MemoryTable
from acmekit.replay.served import access, wire
from acmekit.replay.served.batches import BatchFormat
from acmekit.replay.served.channels import ChannelSpec, ServedChannels
from acmekit.replay.served.client import ServedClient
from acmekit.replay.served.link import HANDSHAKE_SECONDS, WAIT_SECONDS, Endpoint
from acmekit.replay.served.wire import Request
from acmekit.replay.spec import signatures
from acmekit.replay.spec.samples import SampleInfo
from acmekit.system.threads import start_thread
from acmekit.system.timers import Interval, Stopwatch

_log = logging.getLogger(__name__)

_BACKLOG = 1024
_WARNING_SECONDS = 60.0


class MemoryServer:
    """Serves until `stop`, or the end of a `with` block. Clients must show this process's token.

    Args:
        tables: The client that holds the tables. Nothing else may change them meanwhile.
        channels: Channels to keep beside them.
        port: Where to listen; by default, on a free port.
        listen_all: Listens on every interface instead of loopback.
    """

    def __init__(
        self,
        tables: MemoryClient,
        channels: Sequence[ChannelSpec] = (),
        port: int | None = None,
        listen_all: bool = False,
    ) -> None:
        _allow_many_connections()
        self._token = access.token()
        self._tables = _ServedTables(tables)
        self._channels = ServedChannels(channels)
        self._clients: list[ServedClient] = []
        self._warnings = Interval(_WARNING_SECONDS, starts_due=True)
        self._is_stopped = threading.Event()

        self._context = zmq.Context()  # One of its own, as a context has one handler of handshakes.
        self._handshakes = self._context.socket(zmq.REP)
        self._handshakes.bind(access.ZAP_ENDPOINT)
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.plain_server = True
        self._socket.router_mandatory = True
        self._socket.sndhwm = 0  # At a limit, one slow client would block the server.
        self._socket.handshake_ivl = 1000 * HANDSHAKE_SECONDS
        self._socket.backlog = _BACKLOG
        self._socket.tcp_keepalive = 1
        # ZeroMQ drops a peer that sends a larger frame, without reading it. Up to this size, a peer is told the limit.
        self._socket.maxmsgsize = 2 * wire.MAX_MESSAGE_BYTES
        self.port = self._listen(listen_all, port)
        self.endpoint = Endpoint(f"localhost:{self.port}", self._context)
        self._socket.bind(self.endpoint.url)
        self._thread = start_thread("replay", self._serve)

    def _listen(self, listen_all: bool, port: int | None) -> int:
        host = "*" if listen_all else "127.0.0.1"
        self._socket.ipv6 = listen_all  # It then takes both kinds of address.
        try:
            self._socket.bind(f"tcp://{host}:{port or '*'}")
        except zmq.ZMQError as error:
            self._context.destroy(linger=0)
            raise UsageError(f"cannot listen on port {port}: {error}\nChoose another --port.") from None
        port = int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        if not listen_all:
            self._socket.ipv6 = True
            with contextlib.suppress(zmq.ZMQError):  # This host may have no IPv6.
                self._socket.bind(f"tcp://[::1]:{port}")
        return port

    def _serve(self) -> None:
        poller = zmq.Poller()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(self._handshakes, zmq.POLLIN)
        while not self._is_stopped.is_set():
            for socket, _ in poller.poll(round(1000 * WAIT_SECONDS)):
                if socket is self._socket:
                    self._take_request()
                    continue
                refused_peer = access.answer_handshake(socket, self._token)
                if refused_peer and self._warnings.is_due():
                    _log.warning(f"replay refused a connection from {refused_peer}, which lacked the right token")

    def _take_request(self) -> None:
        peer, header, *frames = wire.receive(self._socket)
        request = Request(self._socket, peer.bytes)
        try:
            wire.require_small_header(header)
            request.fields = wire.read_fields(header)
            _require_same_protocol(request.fields.get("protocol"))
            request.arrays = wire.read_arrays(request.fields, frames)
            wire.require_within_limit(sum(array.nbytes for array in request.arrays), "this request")
            handle = self._channels.handlers.get(request.fields["kind"], self._tables.handle)
            handle(request)
        except Exception as error:  # Whatever one client sends, the others are still served.
            request.refuse(error)

    def client(self) -> ServedClient:
        """A new client in this process, which is closed when the server stops."""
        self._clients.append(ServedClient(self.endpoint))
        return self._clients[-1]

    def stop(self) -> None:
        """Closes the clients that it made, and stops serving. Other links to `endpoint` must be closed by now."""
        for client in self._clients:
            client.close()
        self._is_stopped.set()
        self._thread.join()
        self._context.destroy(linger=0)

    def __enter__(self) -> "MemoryServer":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def _require_same_protocol(theirs: object) -> None:
    if theirs != wire.PROTOCOL:
        raise UsageError(
            f"replay runs {wire.PROTOCOL}, but this node runs {theirs!s:.80}.\nInstall the same acmekit on every host."
        )


def _allow_many_connections() -> None:
    """Each actor has three connections, and many systems start a process with a limit of 1,024 descriptors."""
    _, highest = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS refuses "unlimited", which it gives as the highest.
        resource.setrlimit(resource.RLIMIT_NOFILE, (highest, highest))


class _Reader:
    """A request for a batch, and the parts that have been drawn for it."""

    def __init__(self, request: Request, count: int) -> None:
        self.request = request
        self.missing = count
        self._parts: list[tuple[SampleInfo, Rows]] = []

    def draw(self, table: MemoryTable) -> None:
        """Takes as many of the missing items as the limiter allows."""
        for info, rows in table.sample(self.missing, bool(self.request.fields.get("deduplicate"))):
            self._parts.append((info, rows))
            self.missing -= len(info.key)

    def answer(self) -> None:
        """Replies with the items that it has."""
        arrays = [array for info, rows in self._parts for array in (*info, *rows)]
        self.request.answer({"parts": len(self._parts)}, arrays)

    def try_to_answer(self, table: MemoryTable) -> bool:
        """Samples what it can, and returns whether the request is finished."""
        # One draw costs far less than many small ones, so wait for all, unless that holds up an insert or loses items.
        is_short = table.samples_allowed() < self.missing
        if is_short and not table.declared.max_times_sampled and table.can_insert():
            return False
        try:
            self.draw(table)
        except (ValueError, MemoryError) as error:  # As when items of different lengths do not stack.
            self.request.refuse(error)
            return True
        if not self.missing:
            self.answer()
        return not self.missing


class _Waiting:
    """The requests that wait for one table's limiter, oldest first."""

    def __init__(self) -> None:
        self.writers: collections.deque[Request] = collections.deque()
        self.readers: collections.deque[_Reader] = collections.deque()
        self.inserts_waited = Stopwatch()
        self.samples_waited = Stopwatch()


class _ServedTables:
    """Carries out requests on the tables. An insert or a sample that a limiter blocks is answered when allowed."""

    def __init__(self, client: MemoryClient) -> None:
        self._client = client
        self._waiting = {name: _Waiting() for name in client.tables()}
        self._formats: dict[str, BatchFormat] = {}
        self._handlers: dict[str, Callable[[Request], None]] = {
            "tables": self._describe,
            "bytes_held": self._bytes_held,
            "signature": self._signature,
            "insert": self._insert,
            "sample": self._sample,
            "cancel": self._cancel,
            "draw": self._draw,
            "update": self._update,
            "mutate": self._mutate,
            "reset": self._reset,
            "snapshot": self._snapshot,
        }

    def handle(self, request: Request) -> None:
        with self._client.lock:
            self._handlers[request.fields["kind"]](request)

    def _describe(self, request: Request) -> None:
        described = []
        for name, info in self._client.tables().items():
            fields = info.to_json(with_signature=False)
            fields["inserts_waited"] = self._waiting[name].inserts_waited.seconds()
            fields["samples_waited"] = self._waiting[name].samples_waited.seconds()
            described.append(fields)
        request.answer({"tables": described})

    def _bytes_held(self, request: Request) -> None:
        request.answer({"bytes": self._client.bytes_held(request.fields["table"])})

    def _signature(self, request: Request) -> None:
        """Answers with a table's signature. A table that has none takes the request's `proposal`, if there is one."""
        table, proposal = request.fields["table"], request.fields["proposal"]
        if proposal is not None and self._client.signature(table) is None:
            self._client.expect_items(table, signatures.from_json(proposal))
        request.answer({"signature": signatures.to_json(self._client.signature(table))})

    def _insert(self, request: Request) -> None:
        table = request.fields["table"]
        priorities, *arrays = request.arrays
        if table not in self._formats:
            signature = self._client.signature(table)
            if signature is None:
                raise ValueError("an insert came before the table's signature")
            self._formats[table] = BatchFormat(signature)
        rows = self._formats[table].decode_insert(arrays, len(priorities))
        self._client.table(table).insert(rows, self._client.checked_priorities(table, priorities, len(priorities)))
        request.arrays = ()
        self._waiting[table].writers.append(request)
        self._advance()

    def _count(self, request: Request) -> int:
        """The items that a request asks for, which must fit into a reply."""
        count = int(request.fields["count"])
        size = count * wire.sample_bytes(self._client.table(request.fields["table"]).declared.item_bytes)
        wire.require_within_limit(size, f"a sample of {count:,} items")
        if count < 1:
            raise ValueError(f"a sample of {count} items was asked for")
        return count

    def _sample(self, request: Request) -> None:
        reader = _Reader(request, self._count(request))
        self._waiting[request.fields["table"]].readers.append(reader)
        self._advance()

    def _cancel(self, request: Request) -> None:
        """Forgets the samples that this link has asked for, so that they take no items from others."""
        for waiting in self._waiting.values():
            waiting.readers = collections.deque(each for each in waiting.readers if each.request.peer != request.peer)
        self._advance()
        request.answer()

    def _draw(self, request: Request) -> None:
        """Answers at once, with as many of the items as the limiter allows."""
        reader = _Reader(request, self._count(request))
        reader.draw(self._client.table(request.fields["table"]))
        self._advance()
        reader.answer()

    def _update(self, request: Request) -> None:
        keys, priorities = request.arrays
        self._client.update_priorities(request.fields["table"], keys, priorities)
        request.answer()

    def _mutate(self, request: Request) -> None:
        keys, priorities, deletes = (array.tolist() for array in request.arrays)
        self._client.mutate_priorities(request.fields["table"], dict(zip(keys, priorities, strict=True)), deletes)
        self._advance()
        request.answer()

    def _reset(self, request: Request) -> None:
        self._client.reset(request.fields["table"])
        self._advance()
        request.answer()

    def _snapshot(self, request: Request) -> None:
        try:
            self._client.snapshot()
        except OSError as error:
            request.answer({"errno": error.errno, "strerror": error.strerror, "filename": error.filename})
        else:
            request.answer()

    def _advance(self) -> None:
        """Answers the requests that the limiters now allow. An insert into one table may free a side table's reader."""
        for name, waiting in self._waiting.items():
            table = self._client.table(name)
            while waiting.readers and waiting.readers[0].try_to_answer(table):
                waiting.readers.popleft()
            while len(waiting.writers) > len(table.waiting):
                waiting.writers.popleft().answer()
            waiting.inserts_waited.note(bool(waiting.writers))
            waiting.samples_waited.note(bool(waiting.readers))
