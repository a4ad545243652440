"""Writes each item to a table and its side tables under one key, so that one priority update fits them all.

Reverb's own writers draw a new key for each table and never reveal it, so this one speaks the `InsertStream` call
of reverb_service.proto itself. The messages are the same in Reverb 0.7 and 0.14.
"""

import queue
import secrets
import threading

import grpc
import numpy as np
import tensorflow as tf
from google.protobuf.message import Message
from google.protobuf.wrappers_pb2 import BytesValue
from reverb.cc import schema_pb2
from tensorflow.core.framework.tensor_pb2 import TensorProto

_INSERT_STREAM = "/deepmind.reverb.ReverbService/InsertStream"
_CHUNKS_FIELD = 1
_ITEMS_FIELD = 2


class SharedKeyWriter:
    """A `Writer` for a table with side tables. They share each item's data, which is not compressed."""

    def __init__(self, address: str, table: str, sides: list[str]) -> None:
        self.table = table
        self._tables = [table, *sides]
        self._unconfirmed = 0
        self._changed = threading.Condition()
        self._error: str | None = None
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        self._replies = self._channel.stream_stream(_INSERT_STREAM)(iter(self._requests.get, None))
        self._listener = threading.Thread(target=self._listen, name="acmekit-writer", daemon=True)
        self._listener.start()

    def write(self, leaves: list[np.ndarray], priorities: list[float]) -> None:
        """Sends one item for each priority. `leaves` has an `[item, ...]` array for each field."""
        with self._changed:
            self._unconfirmed += len(priorities) * len(self._tables)
        for index, priority in enumerate(priorities):
            key = secrets.randbits(64)
            chunk = schema_pb2.ChunkData(
                chunk_key=key, data_tensors_len=len(leaves), sequence_range={"episode_id": key}
            )
            item = schema_pb2.PrioritizedItem(key=key, priority=priority)
            for column, leaf in enumerate(leaves):
                _fill(chunk.data.tensors.add(), leaf[index : index + 1])
                item.flat_trajectory.columns.add(squeeze=True).chunk_slices.add(chunk_key=key, length=1, index=column)
            request = _field(_CHUNKS_FIELD, chunk)
            for table in self._tables:
                item.table = table
                request += _field(_ITEMS_FIELD, item)
            self._requests.put(request)

    def _listen(self) -> None:
        try:
            for reply in self._replies:
                # Its one field is a packed list of keys, and only the last byte of each is below 128.
                confirmed = sum(byte < 128 for byte in BytesValue.FromString(reply).value)
                with self._changed:
                    self._unconfirmed -= confirmed
                    self._changed.notify_all()
        except grpc.RpcError as error:
            self._error = error.details()

    def wait(self, unconfirmed: int, seconds: float) -> bool:
        """Whether, within `seconds`, the server confirmed all but the newest `unconfirmed` items."""
        if self._error:
            raise RuntimeError(f"cannot write to table {self.table!r}: {self._error}")
        with self._changed:
            return self._changed.wait_for(lambda: self._unconfirmed <= unconfirmed * len(self._tables), seconds)

    def push(self) -> None:
        """Does nothing, as every item is sent at once."""

    def close(self) -> None:
        """Ends the stream. Items that the limiter has not let in are dropped."""
        self._requests.put(None)
        self._replies.cancel()
        self._listener.join(1.0)
        self._channel.close()


def _fill(tensor: TensorProto, array: np.ndarray) -> None:
    tensor.dtype = tf.as_dtype(array.dtype).as_datatype_enum
    for size in array.shape:
        tensor.tensor_shape.dim.add(size=size)
    # Reverb expects Snappy: the length, then here a single literal, whose tag says that four bytes give its size.
    literal = b"\xfc" + (array.nbytes - 1).to_bytes(4, "little") + array.tobytes() if array.nbytes else b""
    tensor.tensor_content = _varint(array.nbytes) + literal


def _field(number: int, message: Message) -> bytes:
    content = message.SerializeToString()
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    """Protocol buffers' integer: seven bits in each byte, lowest first, with the top bit set in all but the last."""
    if number < 128:
        return bytes([number])
    return bytes([number & 127 | 128]) + _varint(number >> 7)
