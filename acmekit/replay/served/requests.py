"""A request as the server holds it, until it can be answered."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import zmq

from acmekit.replay.served import wire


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
        frames = wire.to_frames({"id": self.fields.get("id"), **(fields or {})}, arrays)
        try:
            wire.send(self._socket, [self.peer, *frames], copy=False)
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return False
        return True

    def refuse(self, error: Exception) -> None:
        """Replies with an error, which the client raises."""
        self.answer(wire.refusal(error))
