"""What answers at a server's address."""

import socket

from acmekit.errors import RunError

SILENCE_SECONDS = 60
"""A server that gives no sign of life for this long counts as gone."""

# Both speak first: ZeroMQ with its signature, and gRPC with the length of a short HTTP/2 frame.
_ENGINE_BY_FIRST_BYTE = {b"\xff": "memory", b"\x00": "reverb"}


class ServerGone(RunError):
    """The server ended while it had work to do."""


def _split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def _connect(address: str) -> socket.socket:
    return socket.create_connection(_split(address), timeout=2)


def numeric(address: str) -> str:
    """HOST:PORT with the host's IPv4 address or, if it has none, its IPv6 address in brackets."""
    host, port = _split(address)
    try:
        found = {family: place[0] for family, *_, place in reversed(socket.getaddrinfo(host, port))}
    except OSError as error:
        raise ServerGone(f"the host of replay at {address} cannot be found: {error.strerror}") from None
    if socket.AF_INET in found:
        return f"{found[socket.AF_INET]}:{port}"
    return f"[{host if ':' in host else found[socket.AF_INET6]}]:{port}"  # A literal may name its interface.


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
