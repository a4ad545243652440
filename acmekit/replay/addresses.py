"""What answers at a server's address."""

import socket

from acmekit.errors import RunError

# Both speak first: ZeroMQ with its signature, and gRPC with the length of a short HTTP/2 frame.
_ENGINE_BY_FIRST_BYTE = {b"\xff": "memory", b"\x00": "reverb"}


class ServerGone(RunError):
    """The server ended while it had work to do."""


def _connect(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    return socket.create_connection((host.strip("[]"), int(port)), timeout=2)


def is_listening(address: str) -> bool:
    """Whether a connection to HOST:PORT succeeds within two seconds."""
    try:
        _connect(address).close()
    except OSError:
        return False
    return True


def engine_at(address: str) -> str | None:
    """The engine that serves at HOST:PORT, or None if neither answers within two seconds."""
    try:
        with _connect(address) as connection:
            return _ENGINE_BY_FIRST_BYTE.get(connection.recv(1))
    except OSError:
        return None


def unreachable(address: str, seconds: float) -> RunError:
    """The error for a replay server that stayed silent for this long."""
    return RunError(
        f"the replay server at {address} did not answer within {seconds:g} s.\n"
        "Check that it is running and, if it is on another host, that it was started with --listen-all."
    )
