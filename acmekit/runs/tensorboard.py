"""Writes TensorBoard's event files, with tensorboardX's messages and record format.

Its `SummaryWriter` is not used, as that writes from a thread which dies on a full disk and then blocks every caller.
"""

import os
import time
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import RecordWriter

_FLUSH_SECONDS = 5.0


class TensorBoardWriter:
    """A new event file in `folder`, to which scalars are added.

    It tells TensorBoard to forget what earlier files say from `first_step` on, as a resumed run repeats those steps.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(exist_ok=True)
        self._records = RecordWriter(str(folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"))
        self._flushed = 0.0
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log={"status": SessionLog.START})

    def _write(self, **fields: object) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def add(self, step: int, scalars: dict[str, float]) -> None:
        values = [{"tag": tag.encode(errors="replace"), "simple_value": value} for tag, value in scalars.items()]
        self._write(step=step, summary={"value": values})

    def flush(self) -> None:
        """Writes out what has been added, unless that was last done under five seconds ago."""
        if time.monotonic() > self._flushed + _FLUSH_SECONDS:
            self._flushed = time.monotonic()
            self._records.flush()

    def close(self) -> None:
        self._records.close()
