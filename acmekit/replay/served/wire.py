"""Requests and replies as ZeroMQ messages: a MessagePack header, then one frame for each large array.

An array is its raw bytes, with a dtype and a shape. Nothing is pickled.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np
import zmq

from acmekit._version import VERSION
from acmekit.errors import AcmekitError, RunError, UsageError

PROTOCOL = f"acmekit {VERSION}, protocol 3"
"""Both ends must agree on this. Raise the number with any change to a request, a reply or a control message."""
MAX_MESSAGE_BYTES = 2**29
"""The most that the arrays of one message may hold."""
MAX_HEADER_BYTES = 2**22

_INFO_BYTES = 32
# Small arrays go into the header, since each frame costs a turn at the GIL.
_MAX_INLINE_BYTES = 2**16
_MAX_INLINE_TOTAL = MAX_HEADER_BYTES // 4
_LAST = int(zmq.NOBLOCK)
_MORE_TO_COME = int(zmq.NOBLOCK | zmq.SNDMORE)


class Message(NamedTuple):
    """Plain values, and arrays of numbers."""

    fields: dict[str, Any]
    arrays: Sequence[np.ndarray] = ()


class Request:
    """What a client has asked, and the way back to it.

    Attributes:
        peer: Identifies the client's link.
        fields: The request's values, among them its `kind` and `id`.
        arrays: Its arrays.
    """

    def __init__(self, socket: zmq.Socket, peer: bytes) -> None:
        self._socket = socket
        self.peer = peer
        self.fields: dict[str, Any] = {}
        self.arrays: Sequence[np.ndarray] = ()

    def answer(self, fields: Mapping[str, object] | None = None, arrays: Sequence[np.ndarray] = ()) -> bool:
        """Replies, and returns False if the client has gone. The arrays are not copied, so they must not change."""
        frames = to_frames({"id": self.fields.get("id"), **(fields or {})}, arrays)
        try:
            send(self._socket, [self.peer, *frames], copy=False)
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return False
        return True

    def refuse(self, error: Exception) -> None:
        """Replies with an error, which the client raises."""
        self.answer(_refusal(error))


def send(socket: zmq.Socket, frames: Sequence[Any], copy: bool) -> None:
    """As `send_multipart`, in half the time. It never blocks."""
    for frame in frames[:-1]:
        socket.send(frame, _MORE_TO_COME, copy)
    socket.send(frames[-1], _LAST, copy)


def receive(socket: zmq.Socket) -> list[zmq.Frame]:
    """As `recv_multipart` without copies, in half the time."""
    frames = [socket.recv(copy=False)]
    while frames[-1].more:
        frames.append(socket.recv(copy=False))
    return frames


def to_frames(fields: Mapping[str, object], arrays: Sequence[np.ndarray] = ()) -> list[Any]:
    """The frames of a message. They share the arrays' memory where they can."""
    described: list[tuple[object, ...]] = []
    frames = []
    room = _MAX_INLINE_TOTAL
    for array in arrays:
        axes = None
        if not array.flags.c_contiguous:
            # Sampled images are transposed views. They travel as they lie in memory, since reordering them is slow.
            order = np.argsort(np.negative(array.strides), kind="stable")
            axes = order.argsort().tolist()
            array = np.ascontiguousarray(array.transpose(order))
        if array.nbytes < min(_MAX_INLINE_BYTES, room):
            described.append((array.dtype.str, array.shape, axes, array.tobytes()))
            room -= array.nbytes
        else:
            described.append((array.dtype.str, array.shape, axes, None))
            frames.append(array)
    # A size or a key may be one of NumPy's numbers.
    header = msgpack.packb({**fields, "arrays": described}, default=np.generic.item, unicode_errors="replace")
    return [header, *frames]


def read_fields(header: zmq.Frame) -> dict[str, Any]:
    """The fields in a message's first frame."""
    return dict(msgpack.unpackb(header.buffer))


def read_arrays(fields: dict[str, Any], frames: Sequence[zmq.Frame]) -> list[np.ndarray]:
    """Takes the arrays out of a message's fields. The large ones are views of its other frames."""
    arrays, unread = [], list(frames)
    for dtype, shape, axes, inline in fields.pop("arrays"):
        # `frombuffer` refuses Python objects. The copy can be written to, as a frame can.
        flat = np.frombuffer(unread.pop(0).buffer, dtype) if inline is None else np.frombuffer(inline, dtype).copy()
        arrays.append(flat.reshape(shape).transpose(axes) if axes else flat.reshape(shape))
    return arrays


def require_small_header(header: zmq.Frame) -> None:
    """Refuses a request whose header is too large to be read."""
    if len(header) > MAX_HEADER_BYTES:
        raise RunError(f"a message to replay has a header of {len(header):,} bytes; the limit is {MAX_HEADER_BYTES:,}.")


def sample_bytes(item_bytes: int) -> int:
    """The size in a message of an item with this much data. It includes the sample's info, or the priority."""
    return item_bytes + _INFO_BYTES


def require_within_limit(size: int, what: str) -> None:
    """Refuses `what`, of this many bytes, if one message cannot hold it."""
    if size > MAX_MESSAGE_BYTES:
        raise UsageError(
            f"{what} would take {size:,} bytes, but a message to or from replay holds at most {MAX_MESSAGE_BYTES:,}.\n"
            "Use smaller items or networks, or train in one process."
        )


def _refusal(error: Exception) -> dict[str, object]:
    """The fields of a reply that carries an error. Every version of the protocol must be able to read them."""
    if isinstance(error, AcmekitError):
        return {"error": str(error), "is_usage": isinstance(error, UsageError)}
    return {"error": f"replay could not carry out a request: {type(error).__name__}: {error!s:.500}", "is_usage": False}


def raise_if_refused(reply: Message) -> None:
    """Raises the error that a reply carries, if it has one."""
    if "error" in reply.fields:
        raise (UsageError if reply.fields["is_usage"] else RunError)(reply.fields["error"])
