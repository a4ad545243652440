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
from google.protobuf import descriptor_pb2, message_factory, text_format, wrappers_pb2
from reverb.cc import schema_pb2
from tensorflow.core.framework.tensor_pb2 import TensorProto

from acmekit.system.threads import start_thread

_INSERT_STREAM = "/deepmind.reverb.ReverbService/InsertStream"
# Reverb's wheels lack these two messages. On the wire, a serialised message in a bytes field is an embedded one.
_SCHEMA = """
name: "acmekit/insert_stream.proto" package: "acmekit" syntax: "proto3"
message_type {
  name: "InsertStreamRequest"
  field { name: "chunks" number: 1 label: LABEL_REPEATED type: TYPE_BYTES }
  field { name: "items" number: 2 label: LABEL_REPEATED type: TYPE_BYTES }
}
message_type {
  name: "InsertStreamResponse"
  field { name: "keys" number: 1 label: LABEL_REPEATED type: TYPE_UINT64 }
}
"""
_MESSAGES = message_factory.GetMessages([text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())])
_Request = _MESSAGES["acmekit.InsertStreamRequest"]
_Response = _MESSAGES["acmekit.InsertStreamResponse"]


class SideTablesWriter:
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
        self._listener = start_thread("writer", self._listen)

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
            request = _Request(chunks=[chunk.SerializeToString()])
            for table in self._tables:
                item.table = table
                request.items.append(item.SerializeToString())
            self._requests.put(request.SerializeToString())

    def _listen(self) -> None:
        try:
            for reply in self._replies:
                confirmed = len(_Response.FromString(reply).keys)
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
    tensor.tensor_content = _as_snappy(array.tobytes())


def _as_snappy(content: bytes) -> bytes:
    """Snappy's format, which Reverb expects, without compression: the length as a varint, and then one literal."""
    if not content:
        return b"\0"
    varint = wrappers_pb2.UInt64Value(value=len(content)).SerializeToString()[1:]  # The first byte names the field.
    literal_with_four_length_bytes = b"\xfc"
    return varint + literal_with_four_length_bytes + (len(content) - 1).to_bytes(4, "little") + content
