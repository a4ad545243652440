"""Who may connect. The token is in the environment, so that it is in no command line and in no run file."""

import hashlib
import hmac
import os

import zmq

from acmekit.errors import UsageError

TOKEN_VARIABLE = "ACMEKIT_REPLAY_TOKEN"
ZAP_ENDPOINT = "inproc://zeromq.zap.01"
"""Where ZeroMQ asks whether to accept a connection (RFC 27). A peer that is refused cannot send a message."""


def token() -> str:
    """This process's token, or "" if it has none."""
    return os.environ.get(TOKEN_VARIABLE, "").strip()


def require_token() -> None:
    """Refuses to open replay to other hosts without a token."""
    if not token():
        raise UsageError(
            "--listen-all opens replay to other hosts, so it needs a token.\n"
            f"Give every node the same one, made as in: export {TOKEN_VARIABLE}=$(openssl rand -hex 16)"
        )


def password_of(token: str) -> bytes:
    """What a client shows for a token. It is a digest, since ZeroMQ takes a password of at most 255 bytes."""
    return hashlib.sha256(os.fsencode(token)).hexdigest().encode()


def answer_handshake(zap: zmq.Socket, token: str) -> str | None:
    """Accepts or refuses the connection that ZeroMQ asks about. Returns the peer's address if it was refused."""
    version, request_id, _, peer, _, _, _, password = zap.recv_multipart()
    is_accepted = not token or hmac.compare_digest(password, password_of(token))
    zap.send_multipart([version, request_id, b"200" if is_accepted else b"400", b"", b"", b""])
    return None if is_accepted else peer.decode()


def wrong_token(address: str) -> UsageError:
    """The error for a client that the server has refused."""
    cause = "refused this node's token" if token() else "demands a token, and this node has none"
    return UsageError(f"replay at {address} {cause}.\nSet {TOKEN_VARIABLE} to the value that the server has.")
