"""Requests and replies as ZeroMQ messages: a frame of JSON, then one frame for each array. Nothing is pickled."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import zmq

from acmekit._version import VERSION
from acmekit.errors import AcmekitError, RunError, UsageError

PROTOCOL = f"acmekit {VERSION}, protocol 1"
"""Both ends must agree on this. Raise the number with any change to a request, a reply or a control message."""
MAX_MESSAGE_BYTES = 2**29
"""The most that the arrays of one message may hold."""
MAX_HEADER_BYTES = 2**22

_INFO_BYTES = 32
_LAST = int(zmq.NOBLOCK)
_MORE_TO_COME = int(zmq.NOBLOCK | zmq.SNDMORE)


class Message(NamedTuple):
    """Values that JSON can hold, and arrays of numbers."""

    fields: dict[str, Any]
    arrays: Sequence[np.ndarray] = ()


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
    layouts, frames = [], []
    for array in arrays:
        axes = None
        if not array.flags.c_contiguous:
            # Sampled images are transposed views. They travel as they lie in memory, since reordering them is slow.
            order = np.argsort(np.negative(array.strides), kind="stable")
            axes = order.argsort().tolist()
            array = np.ascontiguousarray(array.transpose(order))
        layouts.append((array.dtype.str, array.shape, axes))
        frames.append(array)
    return [json.dumps({**fields, "arrays": layouts}).encode(), *frames]


def read_fields(header: zmq.Frame) -> dict[str, Any]:
    """The fields in a message's first frame."""
    if len(header) > MAX_HEADER_BYTES:
        raise RunError(f"a message to replay has a header of {len(header):,} bytes; the limit is {MAX_HEADER_BYTES:,}.")
    return dict(json.loads(header.bytes))


def read_arrays(fields: Mapping[str, Any], frames: Sequence[zmq.Frame]) -> list[np.ndarray]:
    """The arrays that a message's fields describe, as views of its other frames."""
    arrays = []
    for (dtype, shape, axes), frame in zip(fields["arrays"], frames, strict=True):
        array = np.frombuffer(frame.buffer, dtype).reshape(shape)  # It refuses Python objects.
        arrays.append(array.transpose(axes) if axes else array)
    return arrays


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


def refusal(error: Exception) -> dict[str, object]:
    """The fields of a reply that carries an error. Every version of the protocol must be able to read them."""
    if isinstance(error, AcmekitError):
        return {"error": str(error), "is_usage": isinstance(error, UsageError)}
    return {"error": f"replay could not carry out a request: {type(error).__name__}: {error!s:.500}", "is_usage": False}


def raise_if_refused(reply: Message) -> None:
    """Raises the error that a reply carries, if it has one."""
    if "error" in reply.fields:
        raise (UsageError if reply.fields["is_usage"] else RunError)(reply.fields["error"])
