"""One connection to the server, on which requests go out and their replies come back in any order."""

import itertools
import logging
import math
import threading
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
import zmq
from zmq.utils.monitor import recv_monitor_message

from acmekit.errors import AcmekitError, RunError
from acmekit.replay.addresses import SILENCE_SECONDS, ServerGone, numeric
from acmekit.replay.datasets import STALL_SECONDS
from acmekit.replay.served import access, wire
from acmekit.replay.served.wire import Message
from acmekit.system.forks import ForkGuard
from acmekit.system.timers import Interval

_log = logging.getLogger(__name__)

WAIT_SECONDS = 0.05
"""A reply ends a wait at once. Without one, a waiting call looks this often at whether it should give up."""
HANDSHAKE_SECONDS = 3600
"""A server that is saving its tables accepts no connection until it is done."""

# ZeroMQ's own thread answers heartbeats, so a server that is busy with a snapshot does not count as gone.
_HEARTBEAT_SECONDS = 2
_PATIENT_SECONDS = 1.0
_ENDINGS = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED | zmq.EVENT_HANDSHAKE_FAILED_AUTH


class Endpoint(NamedTuple):
    """Where a server is."""

    address: str
    """HOST:PORT."""
    context: zmq.Context | None = None
    """That of a server in this process, which is then reached through memory."""
    token: str | None = None
    """What the server demands, if that is not this process's own token."""

    @property
    def is_remote(self) -> bool:
        """Whether messages go through a network socket."""
        return self.context is None

    @property
    def url(self) -> str:
        """The address in ZeroMQ's terms. Given a name that it cannot resolve, ZeroMQ would wait in silence."""
        return f"tcp://{numeric(self.address)}" if self.is_remote else "inproc://replay"


class Link:
    """Threads may share a link, but one that waits holds up the others for `WAIT_SECONDS` at a time.

    It does not connect again, as a server that comes back knows nothing of the requests under way. Once the
    connection has ended, every call raises `ServerGone`.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self.address = endpoint.address
        self._fork_guard = ForkGuard("a replay client")
        self._lock = threading.Lock()
        self._ids = itertools.count()
        self._replies: dict[int, Message] = {}
        self._ending: AcmekitError | None = None

        url = endpoint.url
        self._socket = (endpoint.context or zmq.Context.instance()).socket(zmq.DEALER)
        self._socket.ipv6 = "[" in url
        self._socket.linger = 0
        self._socket.hwm = 0  # No limit: each caller bounds the requests that it has under way.
        self._socket.reconnect_ivl = -1
        self._socket.handshake_ivl = 1000 * HANDSHAKE_SECONDS
        self._socket.heartbeat_ivl = 1000 * _HEARTBEAT_SECONDS
        self._socket.heartbeat_timeout = 1000 * SILENCE_SECONDS  # A heartbeat waits behind a message, however long.
        self._socket.plain_username = b"acmekit"
        self._socket.plain_password = access.password_of(endpoint.token or access.token())
        self._monitor = self._socket.get_monitor_socket(_ENDINGS, f"inproc://monitor-{uuid.uuid4()}")
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(self._monitor, zmq.POLLIN)
        self._socket.connect(url)

    def post(self, kind: str, arrays: Sequence[np.ndarray] = (), **fields: object) -> int:
        """Sends a request, and returns its id. The arrays are copied, so the caller may fill them again."""
        self._check()
        with self._lock:
            self._check()
            request = next(self._ids)
            frames = wire.to_frames({"protocol": wire.PROTOCOL, "id": request, "kind": kind, **fields}, arrays)
            try:
                wire.send(self._socket, frames, copy=True)
            except zmq.Again:  # It has no connection any more, and the monitor says why.
                self._end(self._read_ending() if self._monitor.poll(1000) else self._gone())
        return request

    def replies(self, requests: Collection[int], seconds: float) -> dict[int, Message]:
        """The replies to these requests that have come, after waiting up to `seconds` for one."""
        self._check()
        with self._lock:
            self._check()
            deadline = time.monotonic() + seconds
            while self._replies.keys().isdisjoint(requests) and self._receive(deadline - time.monotonic()):
                pass
            return {request: self._replies.pop(request) for request in requests if request in self._replies}

    def wait(self, requests: Collection[int], seconds: float) -> dict[int, Message]:
        """As `replies`, but a refusal is raised."""
        replies = self.replies(requests, seconds)
        for reply in replies.values():
            wire.raise_if_refused(reply)
        return replies

    def _receive(self, seconds: float) -> bool:
        """Takes in one reply, and returns False if none came in time."""
        ready = dict(self._poller.poll(max(0, math.ceil(1000 * seconds))))
        if self._socket in ready:
            header, *frames = wire.receive(self._socket)
            fields = wire.read_fields(header)
            self._replies[fields["id"]] = Message(fields, wire.read_arrays(fields, frames))
        elif ready:
            self._end(self._read_ending())
        return bool(ready)

    def reply_to(self, request: int, on_wait: Callable[[], None]) -> Message:
        """Waits for a reply. `on_wait` may raise to give up, but only after a second, so that a node can still save."""
        patient_until = time.monotonic() + _PATIENT_SECONDS
        report = Interval(STALL_SECONDS)
        while not (replies := self.wait([request], WAIT_SECONDS)):
            if time.monotonic() > patient_until:
                on_wait()
            if report.is_due():
                _log.warning(f"still waiting to hear from replay at {self.address}")
        return replies[request]

    def _read_ending(self) -> AcmekitError:
        if recv_monitor_message(self._monitor)["event"] == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            return access.wrong_token(self.address)
        return self._gone()

    def _gone(self) -> ServerGone:
        return ServerGone(f"the connection to replay at {self.address} was lost")

    def _end(self, error: AcmekitError) -> None:
        self._ending = error
        raise error

    def _check(self) -> None:
        self._fork_guard.check()
        if self._ending:
            raise type(self._ending)(str(self._ending))

    def close(self) -> None:
        """Ends the connection. In a forked process it does nothing."""
        if self._fork_guard.is_forked():
            return
        self._ending = self._ending or RunError("the connection to replay is closed")
        with self._lock:
            if not self._socket.closed:
                self._socket.disable_monitor()
                self._monitor.close(linger=0)
                self._socket.close()
