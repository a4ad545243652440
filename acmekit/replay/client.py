"""Reverb's client, with batched inserts, prefetching datasets and no silent waits."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import reverb
from reverb.cc import schema_pb2

from acmekit.errors import RunError, UsageError
from acmekit.replay import packed, signatures, tables
from acmekit.replay.base import BaseClient
from acmekit.replay.prefetch import STALL_SECONDS, Prefetcher
from acmekit.replay.reader import Draw, read_batches
from acmekit.replay.samples import ReplaySample
from acmekit.replay.server import unreachable
from acmekit.replay.shared_keys import SharedKeyWriter
from acmekit.replay.worker import Worker
from acmekit.replay.writer import Writer
from acmekit.trees import Nest

_log = logging.getLogger(__name__)

# Reverb warns from 50 unconfirmed items on.
_MAX_UNCONFIRMED = 32
_WAIT_SECONDS = 0.02
_PRIORITY_SECONDS = 3.0


class Client(BaseClient, reverb.Client):
    """A connection to a replay server, which must answer within `timeout` seconds."""

    def __init__(self, server_address: str, timeout: float = 30) -> None:
        reverb.Client.__init__(self, server_address)
        BaseClient.__init__(self)
        self.timeout = timeout
        self._packed: dict[str, Nest] = {}
        """The signature under which each packed table really stores its items."""
        self._writers: dict[str, Writer | SharedKeyWriter] = {}
        self._columns: dict[str, list[signatures.Column]] = {}
        self._draws: dict[str, Draw] = {}
        self._names: list[str] = []
        self._caller = Worker()
        self._lock = threading.RLock()
        self._closed = threading.Event()

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self.server_address, self.timeout)

    def tables(self) -> dict[str, tables.TableInfo]:
        """Each table's settings and counts. Signatures are left out, as decoding them is slow; see `signature`."""
        infos = [schema_pb2.TableInfo.FromString(raw) for raw in self._ask(self._client.ServerInfo)]
        self._names = [info.name for info in infos]
        return {info.name: tables.from_reverb(info, None) for info in infos}

    def signature(self, table: str) -> Nest:
        """The table's signature; without one, that of the first item written here; until then, None."""
        if table not in self._signatures:
            infos = self._ask(self.server_info)
            if table not in infos:
                raise self._unknown(table, infos)
            stored = infos[table].signature
            if (declared := packed.declared_signature(stored)) is not None:
                self._packed[table] = stored
            self._signatures.setdefault(table, signatures.with_own_types(stored) if declared is None else declared)
        return self._signatures[table]

    def _ask(self, question: Callable[[int], Any], on_wait: Callable[[], None] | None = None) -> Any:
        deadline = time.monotonic() + self.timeout
        while time.monotonic() < deadline:
            try:
                return question(1)
            except (RuntimeError, reverb.DeadlineExceededError):
                (on_wait or self.on_wait)()
                time.sleep(_WAIT_SECONDS)
        raise unreachable(self.server_address, self.timeout)

    def _write(self, table: str, leaves: list[np.ndarray], priorities: np.ndarray) -> None:
        with self._lock:
            writer = self._writers[table] = self._writers.get(table) or self._open_writer(table)
            if table in self._packed:
                leaves = [packed.pack(leaves, self._columns[table])]
            else:
                pairs = zip(leaves, self._columns[table], strict=True)
                leaves = [leaf.astype(dtype, copy=False) for leaf, (_, dtype) in pairs]
            writer.write(leaves, priorities.tolist())

    def add_batch(self, table: str, items: Nest, priorities: Any = None) -> None:
        super().add_batch(table, items, priorities)
        if self.blocking and table in self._writers:
            self._wait_for(self._writers[table], _MAX_UNCONFIRMED)

    def _open_writer(self, table: str) -> Writer | SharedKeyWriter:
        columns = self._columns[table] = list(signatures.columns(self.signature(table)).values())
        if sides := self._sides(table):
            if any(dtype.kind not in "biufc" for _, dtype in columns):
                raise UsageError(f"table {table!r} has side tables, so it can hold only numbers.\nStore text as uint8.")
            return SharedKeyWriter(self.server_address, table, sides)
        lengths = [1 if self.tables()[table].max_times_sampled else tables.chunk_rows(each) for each in columns]
        return Writer(self, table, [min(lengths)] if table in self._packed else lengths)

    def _sides(self, table: str) -> list[str]:
        return tables.side_tables(table, self._names or self.tables())

    def push(self, seconds: float = 0.0) -> bool:
        arrived = [writer.wait(0, seconds) if seconds else writer.push() for writer in list(self._writers.values())]
        return all(arrived)

    def flush(self) -> None:
        """Waits until the server has every priority and, unless `blocking` is off, every item so far."""
        self._wait_for_caller()
        for writer in list(self._writers.values()) if self.blocking else ():
            self._wait_for(writer, 0)

    def _wait_for(self, writer: Writer | SharedKeyWriter, unconfirmed: int) -> None:
        self._wait(lambda: writer.wait(unconfirmed, _WAIT_SECONDS), lambda: f"insert into {self.explain(writer.table)}")

    def _wait_for_caller(self) -> None:
        self._wait(lambda: self._caller.wait(_WAIT_SECONDS), lambda: f"hear from replay at {self.server_address}")

    def _wait(self, is_done: Callable[[], bool], purpose: Callable[[], str]) -> None:
        reported = time.monotonic()
        while not is_done():
            self.on_wait()
            if time.monotonic() - reported > STALL_SECONDS:
                reported = time.monotonic()
                self.tables()  # Raises when the server is gone.
                _log.warning(f"still waiting to {purpose()}")

    def explain(self, table: str) -> str:
        return f"replay at {self.server_address}, where {self.tables()[table]}"

    def update_priorities(self, table: str, keys: np.ndarray, priorities: Any) -> None:
        """Gives sampled items new priorities, in the background. Items that have left the table are skipped."""
        keys, priorities = self._noted(table, keys, priorities)
        # Not `_wait`, whose `on_wait` may raise: that would end a learner's step halfway, with nothing saved.
        if not self._caller.wait(_PRIORITY_SECONDS):
            _log.warning(f"replay at {self.server_address} is slow to answer, so one batch keeps its old priorities")
            return
        self._caller.submit(self._mutate, table, dict(zip(keys.tolist(), priorities.tolist(), strict=True)))

    def _mutate(self, table: str, updates: dict[int, float]) -> None:
        try:
            for name in (table, *self._sides(table)):
                self.mutate_priorities(name, updates)
        except RuntimeError as error:  # The connection broke. The learner must finish its step, so that it can save.
            _log.warning(f"one batch keeps its old priorities, as replay did not take them: {error}")

    def snapshot(self) -> str:
        """Has the server save its tables, waits for as long as it is alive, and returns where it saved them."""
        self.push(0.2)
        paths: list[str] = []
        self._caller.submit(lambda: paths.append(self.checkpoint()))
        try:
            while not self._caller.wait(1.0):
                self._ask(self._client.ServerInfo, on_wait=lambda: None)
        except (RuntimeError, ValueError) as error:
            raise RunError(f"Reverb could not save its tables: {error}") from None
        return paths[0]

    def send(self, table: str, message: bytes) -> None:
        """Inserts bytes into a table with `message_signature`, and waits until the server has them."""
        self.add_batch(table, np.array([message], object))
        self._wait_for(self._writers[table], 0)

    def receive(self, table: str, count: int = 1) -> list[bytes]:
        """Draws messages from a table. It waits until there are that many."""
        samples: list[Any] = []
        self._caller.submit(lambda: samples.extend(self.sample(table, count, emit_timesteps=False)))
        self._wait_for_caller()
        return [np.asarray(sample.data[0], object).item() for sample in samples]

    def dataset(self, table: str, batch_size: int) -> Prefetcher:
        self.signature(table)
        self.datasets.append(Prefetcher(self._read(table, batch_size), lambda: f"samples of {self.explain(table)}"))
        return self.datasets[-1]

    def _read(self, table: str, batch_size: int) -> Iterator[ReplaySample]:
        while (signature := self.signature(table)) is None:
            if self._closed.wait(0.01):
                return
        for sample in read_batches(
            self.server_address, table, self._packed.get(table, signature), batch_size, self._closed
        ):
            yield self._unpacked(table, sample)

    def prefetch(self, source: Iterable[Any]) -> Prefetcher:
        return source if isinstance(source, Prefetcher) else Prefetcher(source)

    def draw(self, table: str, count: int) -> list[ReplaySample]:
        info, signature = self.tables()[table], self.signature(table)
        draw = self._draws.setdefault(table, Draw())
        if draw.is_idle() and (count := min(count, info.samples_allowed)):
            draw.start(self._client, table, self._packed.get(table, signature), count)
        return [self._unpacked(table, sample) for sample in draw.collect()]

    def _unpacked(self, table: str, sample: ReplaySample) -> ReplaySample:
        is_packed = table in self._packed
        return sample._replace(data=packed.unpack(sample.data, self._signatures[table])) if is_packed else sample

    def discard(self, table: str, count: int) -> None:
        """Draws items that nobody will read, to let a rate-limited table take inserts again."""
        for _ in self.sample(table, count, emit_timesteps=False):
            pass

    def close(self) -> None:
        """Ends the datasets and writers. Items that the limiter has not let in are dropped."""
        self._closed.set()
        self._caller.close()
        for draw in self._draws.values():
            draw.close()
        for dataset in self.datasets:
            dataset.close()
        with self._lock:
            while self._writers:
                self._writers.popitem()[1].close()
        for dataset in self.datasets:
            dataset.join()
