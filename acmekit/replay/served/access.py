"""Who may connect. A server always demands a token, which is in no command line and no log."""

import hashlib
import hmac
import os
import secrets

import zmq

from acmekit.errors import UsageError

TOKEN_VARIABLE = "ACMEKIT_REPLAY_TOKEN"
ZAP_ENDPOINT = "inproc://zeromq.zap.01"
"""Where ZeroMQ asks whether to accept a connection (RFC 27). A peer that is refused cannot send a message."""

_RANDOM_TOKEN = secrets.token_hex()


def given_token() -> str:
    """The token in this process's environment, or "" if there is none."""
    return os.environ.get(TOKEN_VARIABLE, "").strip()


def token() -> str:
    """The given token, or else a random one that only this process knows until it tells its nodes."""
    return given_token() or _RANDOM_TOKEN


def password_of(token: str) -> bytes:
    """What a client shows for a token. It is a digest, since ZeroMQ takes a password of at most 255 bytes."""
    return hashlib.sha256(os.fsencode(token)).hexdigest().encode()


def answer_handshake(zap: zmq.Socket, token: str) -> str | None:
    """Accepts or refuses the connection that ZeroMQ asks about. Returns the peer's address if it was refused."""
    version, request_id, _, peer, _, _, _, password = zap.recv_multipart()
    is_accepted = hmac.compare_digest(password, password_of(token))
    zap.send_multipart([version, request_id, b"200" if is_accepted else b"400", b"", b"", b""])
    return None if is_accepted else peer.decode().removeprefix("::ffff:")


def wrong_token(address: str) -> UsageError:
    """The error for a client that the server has refused."""
    cause = "refused this node's token" if given_token() else "demands a token, and this node has none"
    return UsageError(
        f"replay at {address} {cause}.\n"
        f"Give every node the same {TOKEN_VARIABLE}, or start them as one user on one run directory (act --run DIR)."
    )
