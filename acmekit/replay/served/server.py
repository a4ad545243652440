"""Serves the memory engine's tables, and some channels, from a thread of this process."""

import contextlib
import logging
import resource
import threading
from collections.abc import Sequence

import zmq

from acmekit.errors import UsageError
from acmekit.replay.memory.client import MemoryClient
from acmekit.replay.served import access, wire
from acmekit.replay.served.channels import ChannelSpec, ServedChannels
from acmekit.replay.served.client import ServedClient
from acmekit.replay.served.link import HANDSHAKE_SECONDS, WAIT_SECONDS, Endpoint
from acmekit.replay.served.requests import Request
from acmekit.replay.served.tables import ServedTables
from acmekit.system.threads import start_thread
from acmekit.system.timers import Interval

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
        self._handlers = ServedTables(tables).handlers | ServedChannels(channels).handlers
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
                elif (stranger := access.answer_handshake(socket, self._token)) and self._warnings.is_due():
                    _log.warning(f"replay refused a connection from {stranger}, which lacked the right token")

    def _take_request(self) -> None:
        peer, header, *frames = wire.receive(self._socket)
        request = Request(self._socket, peer.bytes)
        try:
            wire.require_small_header(header)
            request.fields = wire.read_fields(header)
            _require_same_protocol(request.fields.get("protocol"))
            request.arrays = wire.read_arrays(request.fields, frames)
            wire.require_within_limit(sum(array.nbytes for array in request.arrays), "this request")
            self._handlers[request.fields["kind"]](request)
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
