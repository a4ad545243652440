"""Ends the calls that wait for a server which will never come back.

Reverb cannot cancel a sample or a priority update, and retries it for ever, with its threads and its memory. So a
client is given a second address to try. Nothing listens there until the client gives up, and then every call fails.
"""

import concurrent.futures
import socket
import time
from collections.abc import Callable

import grpc

from acmekit.replay.addresses import numeric
from acmekit.system.threads import start_thread

_LONGEST_SECONDS = 150.0  # gRPC leaves up to two minutes between its attempts to connect.


class DeadEnd:
    """A port on loopback, held for a client of the server at `address`.

    Attributes:
        target: What to give gRPC in place of the address.
    """

    def __init__(self, address: str) -> None:
        self._socket = socket.socket()
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)  # So that gRPC can listen on it too.
        self._socket.bind(("127.0.0.1", 0))
        self._port = self._socket.getsockname()[1]
        first = numeric(address)
        if first.startswith("["):
            self.target = f"ipv6:{first},[::ffff:127.0.0.1]:{self._port}"
        else:
            self.target = f"ipv4:{first},127.0.0.1:{self._port}"

    def refuse_calls(self, have_ended: Callable[[], bool]) -> None:
        """In the background, answers every call with an error until they `have_ended`, and then gives up the port."""
        server = grpc.server(concurrent.futures.ThreadPoolExecutor(1))  # It has no methods.
        server.add_insecure_port(f"127.0.0.1:{self._port}")
        server.start()

        def wait() -> None:
            deadline = time.monotonic() + _LONGEST_SECONDS
            while not have_ended() and time.monotonic() < deadline:
                time.sleep(0.1)
            server.stop(grace=None)
            self.close()

        start_thread("dead-end", wait)

    def close(self) -> None:
        """Gives up the port."""
        self._socket.close()
