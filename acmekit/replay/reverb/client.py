"""Reverb's client, with batched inserts, prefetching datasets and no silent waits."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np
import numpy.typing as npt
import reverb
from reverb import pybind
from reverb.cc import schema_pb2

from acmekit.errors import RunError, UsageError
from acmekit.replay.addresses import SILENCE_SECONDS, ServerGone, engine_at, is_listening, unreachable
from acmekit.replay.client import BaseClient, unknown_table
from acmekit.replay.datasets import Prefetcher
from acmekit.replay.reverb import checkpoints
from acmekit.replay.reverb.loading import GRPC_GUARD
from acmekit.replay.reverb.packed import PackedFormat, packed_format_of
from acmekit.replay.reverb.reader import ExactRead, ItemFormat, read_batches
from acmekit.replay.reverb.side_tables import SideTablesWriter
from acmekit.replay.reverb.tables import read_info
from acmekit.replay.reverb.writer import Writer, open_writer
from acmekit.replay.sizing import Storage, item_estimate
from acmekit.replay.spec import signatures
from acmekit.replay.spec.samples import ReplaySample, concatenate, count_items, split
from acmekit.replay.spec.table import TableInfo, side_tables
from acmekit.system.threads import Worker
from acmekit.trees import Nest

_log = logging.getLogger(__name__)

# Reverb warns from 50 unconfirmed items on.
_MAX_UNCONFIRMED = 32
_WAIT_SECONDS = 0.02
_PRIORITY_SECONDS = 3.0

Answer = TypeVar("Answer")


class Client(BaseClient, reverb.Client):
    """A `ReplayClient` that is also a `reverb.Client`. The server must answer within `timeout` seconds."""

    def __init__(self, server_address: str, timeout: float = 30, *, _target: str | None = None) -> None:
        self._target = _target or server_address
        """What gRPC connects to: the address or, from a `DeadEnd`, the address and a second one."""
        # Not an error yet: a `multiprocessing.Pool` hangs if its worker cannot unpickle a task.
        if not GRPC_GUARD.is_forked:
            GRPC_GUARD.users.add(self)
            reverb.Client.__init__(self, self._target)
        self._server_address = server_address
        BaseClient.__init__(self)
        self.timeout = timeout
        self.datasets: list[Prefetcher[ReplaySample]] = []
        self._packed_formats: dict[str, PackedFormat] = {}
        """How each packed table really stores its items."""
        self._writers: dict[str, Writer | SideTablesWriter] = {}
        self._columns: dict[str, list[signatures.Column]] = {}
        self._exact_reads: dict[str, ExactRead] = {}
        self._table_names: list[str] = []
        self._worker = Worker()
        """Makes the calls that Reverb gives no timeout."""
        self._lock = threading.RLock()
        self._is_closed = False

    @property
    def _client(self) -> pybind.Client:
        """The C++ client, through which every method of `reverb.Client` goes."""
        GRPC_GUARD.check()
        return self._native

    @_client.setter
    def _client(self, native: pybind.Client) -> None:
        self._native = native

    def __reduce__(self) -> tuple[type["Client"], tuple[str, float]]:
        return Client, (self.server_address, self.timeout)

    def tables(self) -> dict[str, TableInfo]:
        infos = [schema_pb2.TableInfo.FromString(raw) for raw in self._ask(self._client.ServerInfo)]
        self._table_names = [info.name for info in infos]
        return {info.name: read_info(info) for info in infos}

    def signature(self, table: str) -> Nest:
        if table not in self._signatures:
            infos = self._ask(self.server_info)
            if table not in infos:
                raise unknown_table(table, infos)
            stored = signatures.as_field_specs(infos[table].signature)
            if packed := packed_format_of(stored):
                self._packed_formats[table] = packed
            self._signatures.setdefault(table, packed.signature if packed else stored)
        return self._signatures[table]

    def bytes_held(self, table: str) -> int:
        """An estimate of the size of a table's items, before compression. Reverb does not say."""
        item = item_estimate(self.signature(table), Storage("memory"))
        return self.tables()[table].size * item.likely

    def explain(self, table: str) -> str:
        return f"replay at {self.server_address}, where {self.tables()[table]}"

    def _ask(self, question: Callable[[int], Answer], on_wait: Callable[[], None] | None = None) -> Answer:
        """Repeats a call that takes a timeout in whole seconds, until the server answers."""
        deadline = time.monotonic() + self.timeout
        while time.monotonic() < deadline:
            try:
                return question(1)
            except (RuntimeError, reverb.DeadlineExceededError):
                (on_wait or self.on_wait)()
                time.sleep(_WAIT_SECONDS)
        raise unreachable(self.server_address, self.timeout)

    def add_batch(self, table: str, items: Nest, priorities: npt.ArrayLike | None = None) -> None:
        GRPC_GUARD.check()
        super().add_batch(table, items, priorities)
        if self.blocking and table in self._writers:
            self._wait_for_writer(self._writers[table], _MAX_UNCONFIRMED)

    def _write(self, table: str, leaves: list[np.ndarray], priorities: np.ndarray) -> None:
        with self._lock:
            if table not in self._writers:
                self._writers[table] = self._open_writer(table)
            packed = self._packed_formats.get(table)
            if packed and not packed.frame_counts:
                leaves = [packed.records(leaves)]
            else:
                pairs = zip(leaves, self._columns[table], strict=True)
                leaves = [leaf.astype(dtype, copy=False) for leaf, (_, dtype) in pairs]
            self._writers[table].write(leaves, priorities.tolist())

    def _open_writer(self, table: str) -> Writer | SideTablesWriter:
        columns = self._columns[table] = list(signatures.columns(self.signature(table)).values())
        packed = self._packed_formats.get(table)
        sides = self._side_tables(table)
        if not sides:
            return open_writer(self, table, columns, packed, is_queue=self.tables()[table].max_times_sampled > 0)
        if packed and packed.frame_counts:
            raise UsageError(f"table {table!r} was packed without side tables.\nDelete its snapshot to add them.")
        if not signatures.are_numbers(columns):
            raise UsageError(f"table {table!r} has side tables, so it can hold only numbers.\nStore text as uint8.")
        return SideTablesWriter(self.server_address, table, sides)

    def _side_tables(self, table: str) -> list[str]:
        return side_tables(table, self._table_names or self.tables())

    def push(self, seconds: float = 0.0) -> bool:
        GRPC_GUARD.check()
        have_all_arrived = True
        for writer in list(self._writers.values()):
            if seconds:
                have_all_arrived &= writer.wait(0, seconds)
            else:
                writer.push()
                have_all_arrived = False
        return have_all_arrived

    def flush(self) -> None:
        self._wait_for_worker()
        if self.blocking:
            for writer in list(self._writers.values()):
                self._wait_for_writer(writer, 0)

    def _wait_for_writer(self, writer: Writer | SideTablesWriter, unconfirmed: int) -> None:
        GRPC_GUARD.check()
        self._wait(lambda: writer.wait(unconfirmed, _WAIT_SECONDS), lambda: f"insert into {self.explain(writer.table)}")

    def _wait_for_worker(self) -> None:
        GRPC_GUARD.check()
        self._wait(lambda: self._worker.wait(_WAIT_SECONDS), lambda: f"hear from replay at {self.server_address}")

    def update_priorities(self, table: str, keys: np.ndarray, priorities: npt.ArrayLike) -> None:
        GRPC_GUARD.check()
        keys, priorities = self._checked_update(table, keys, priorities)
        # Not `_wait`, whose `on_wait` may raise: that would end a learner's step halfway, with nothing saved.
        if not self._worker.wait(_PRIORITY_SECONDS):
            _log.warning(f"replay at {self.server_address} is slow to answer, so one batch keeps its old priorities")
            return
        updates = dict(zip(keys.tolist(), priorities.tolist(), strict=True))
        self._worker.submit(functools.partial(self._mutate, table, updates))

    def _mutate(self, table: str, updates: dict[int, float]) -> None:
        try:
            for name in (table, *self._side_tables(table)):
                self.mutate_priorities(name, updates)
        except RuntimeError as error:  # The connection broke. The learner must finish its step, so that it can save.
            if not self._is_closed:
                _log.warning(f"one batch keeps its old priorities, as replay did not take them: {error}")

    def snapshot(self) -> str:
        """Has the server save its tables, waits for as long as it is alive, and returns where it saved them."""
        self.push(0.2)
        self._worker.wait(_PRIORITY_SECONDS)
        heard_at = time.monotonic()

        def require_alive() -> None:
            nonlocal heard_at
            self._require_listening()
            if engine_at(self.server_address):  # The kernel accepts connections for a frozen server too.
                heard_at = time.monotonic()
            elif time.monotonic() - heard_at > SILENCE_SECONDS:
                raise ServerGone(f"replay at {self.server_address} fell silent before it had saved its tables")

        with contextlib.closing(Worker()) as worker:
            path = worker.submit(self.checkpoint)
            try:
                while not worker.wait(1.0):
                    self._ask(self._client.ServerInfo, on_wait=require_alive)
                    heard_at = time.monotonic()
            except ServerGone:
                raise
            except (RuntimeError, ValueError) as error:
                self._require_listening()
                raise RunError(f"Reverb could not save its tables: {error}") from None
        return str(checkpoints.keep(Path(path.result())))

    def _require_listening(self) -> None:
        if not is_listening(self.server_address):
            raise ServerGone(f"replay at {self.server_address} went away before it had saved its tables") from None

    def send(self, table: str, message: bytes) -> None:
        """Inserts bytes into a table of byte strings, and waits until the server has them."""
        self.add_batch(table, np.array([message], object))
        self._wait_for_writer(self._writers[table], 0)

    def receive(self, table: str, count: int = 1) -> list[bytes]:
        """Draws items from a table of byte strings. It waits until there are that many."""
        samples = self._worker.submit(lambda: list(self.sample(table, count, emit_timesteps=False)))
        self._wait_for_worker()
        return [np.asarray(sample.data[0], object).item() for sample in samples.result()]

    def dataset(self, table: str, batch_size: int) -> Prefetcher[ReplaySample]:
        """Endless samples of `batch_size` items each, as NumPy arrays, read one ahead in a thread.

        If the table has no signature and others fill it, a sample's data is the list of the items' columns.
        """
        GRPC_GUARD.check()
        self.signature(table)
        closed = threading.Event()
        batches = self._read(table, batch_size, closed)
        dataset = Prefetcher(batches, lambda: f"samples of {self.explain(table)}", on_close=closed.set)
        with self._lock:
            self.datasets = [*(each for each in self.datasets if not each.has_ended), dataset]
        if self._is_closed:
            dataset.close()
        return dataset

    def _read(self, table: str, batch_size: int, closed: threading.Event) -> Iterator[ReplaySample]:
        while self.signature(table) is None:
            # In this order, since this client declares a signature before its first item can be in the table.
            if not self.awaits_signatures and self.tables()[table].size and self.signature(table) is None:
                yield from self._read_columns(table, batch_size, closed)
            if closed.wait(_WAIT_SECONDS):
                return
        yield from read_batches(self._target, table, self._format(table), batch_size, closed)

    def _read_columns(self, table: str, batch_size: int, closed: threading.Event) -> Iterator[ReplaySample]:
        """Reads without a signature, which Reverb's own dataset cannot."""
        with contextlib.closing(ExactRead()) as read:
            held: list[ReplaySample] = []
            while not closed.is_set():
                parts = self._draw_with(read, table, ItemFormat(None), batch_size - count_items(held))
                held += parts
                if count_items(held) >= batch_size:
                    batch, held = split(held, batch_size)
                    yield concatenate(batch)
                elif not parts:
                    closed.wait(_WAIT_SECONDS)

    def draw(self, table: str, count: int) -> list[ReplaySample]:
        item_format = self._format(table)
        return self._draw_with(self._exact_reads.setdefault(table, ExactRead()), table, item_format, count)

    def _draw_with(self, read: ExactRead, table: str, item_format: ItemFormat, count: int) -> list[ReplaySample]:
        count = min(count, self.tables()[table].samples_allowed)
        if read.is_idle() and count:
            read.start(self._client, table, item_format, count)
        parts = read.collect()
        while not parts and not read.is_idle() and self.tables()[table].samples_allowed:  # The read is merely slow.
            self.on_wait()
            parts = read.collect()
        return parts

    def _format(self, table: str) -> ItemFormat:
        signature = self.signature(table)  # First, as it finds out whether the table is packed.
        return ItemFormat(signature, self._packed_formats.get(table))

    def discard(self, table: str, count: int) -> None:
        for _ in self.sample(table, count, emit_timesteps=False):
            pass

    def has_ended(self) -> bool:
        """Whether it is closed, and none of its calls still waits for the server."""
        readers: list[ExactRead | Prefetcher[ReplaySample]] = [*self._exact_reads.values(), *self.datasets]
        return self._is_closed and self._worker.has_ended and all(reader.has_ended for reader in readers)

    def close(self) -> None:
        """Ends the datasets and writers. Items that the limiter has not let in are dropped."""
        if GRPC_GUARD.is_forked:
            return
        self._is_closed = True
        self._worker.close()
        for read in self._exact_reads.values():
            read.close()
        for dataset in self.datasets:
            dataset.close()
        with self._lock:
            while self._writers:
                _, writer = self._writers.popitem()
                writer.close()
        for dataset in self.datasets:
            dataset.join()
