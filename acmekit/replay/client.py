"""Reverb's client, with batched inserts, prefetching datasets and no silent waits."""

import collections
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import reverb
import tree
from reverb.cc import schema_pb2

from acmekit.errors import RunError, UsageError, suggest
from acmekit.replay import packed, signatures, tables
from acmekit.replay.prefetch import STALL_SECONDS, Prefetcher
from acmekit.replay.reader import read_batches
from acmekit.replay.samples import ReplaySample
from acmekit.replay.server import unreachable
from acmekit.replay.worker import Worker
from acmekit.replay.writer import Writer
from acmekit.trees import Nest

_log = logging.getLogger(__name__)

# Reverb warns from 50 unconfirmed items on.
_MAX_UNCONFIRMED = 32
_WAIT_SECONDS = 0.02
_PRIORITY_SECONDS = 3.0


class Client(reverb.Client):
    """A connection to a replay server, which must answer within `timeout` seconds."""

    def __init__(self, server_address: str, timeout: float = 30) -> None:
        super().__init__(server_address)
        self.timeout = timeout
        self.blocking = True
        """Whether a write waits for the rate limiter. A loop that also runs the learner turns this off."""
        self.on_wait: Callable[[], None] = lambda: None
        """Called many times a second while a call waits. It may raise to give up."""
        self.written: dict[str, int] = collections.defaultdict(int)
        """Items handed to `add_batch`, by table, whether or not the limiter has let them in yet."""
        self.max_priorities: dict[str, float] = {}
        """The highest priority that each table was given. New items get it by default."""
        self.datasets: list[Prefetcher] = []
        self._signatures: dict[str, Nest] = {}
        self._packed: dict[str, Nest] = {}
        """The signature under which each packed table really stores its items."""
        self._writers: dict[str, Writer] = {}
        self._caller = Worker()
        self._lock = threading.RLock()
        self._closed = threading.Event()

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self.server_address, self.timeout)

    def tables(self) -> dict[str, tables.TableInfo]:
        """Each table's settings and counts. Signatures are left out, as decoding them is slow; see `signature`."""
        infos = [schema_pb2.TableInfo.FromString(raw) for raw in self._ask(self._client.ServerInfo)]
        return {info.name: tables.from_reverb(info, None) for info in infos}

    def signature(self, table: str) -> Nest:
        """The table's signature; without one, that of the first item written here; until then, None."""
        if table not in self._signatures:
            infos = self._ask(self.server_info)
            if table not in infos:
                hint = suggest(table, infos, f"The server has: {', '.join(infos)}.")
                raise UsageError(f"there is no replay table named {table!r}. {hint}")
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

    def expect_items(self, table: str, spec: Nest) -> None:
        """Refuses items of this spec unless they fit the table, naming the field."""
        if self.signature(table) is None:
            self._signatures[table] = signatures.signature(spec)
        signatures.check_item(table, signatures.columns(self._signatures[table]), signatures.columns(spec))

    def add_batch(self, table: str, items: Nest, priorities: Any = None) -> None:
        """Inserts one item for each row of `items`."""
        leaves = [np.asarray(leaf) for leaf in tree.flatten(items)]
        count = len(leaves[0])
        if not count:
            return
        if priorities is None:
            priorities = [self.max_priorities.get(table, 1.0)] * count
        else:
            priorities = np.broadcast_to(_checked(table, priorities), count).tolist()
        with self._lock:
            writer = self._writers.get(table)
            layout: list[signatures.Column] = [(leaf.shape[1:], leaf.dtype) for leaf in leaves]
            if writer is None or layout != writer.layout:
                self.expect_items(table, tree.unflatten_as(items, [leaf[0, ...] for leaf in leaves]))
                writer = self._writers[table] = writer or self._open_writer(table)
                writer.layout = layout
            writer.write(leaves, priorities)
            self.written[table] += count
        if self.blocking:
            self._wait_for(writer, _MAX_UNCONFIRMED)

    def _open_writer(self, table: str) -> Writer:
        columns, is_queue = signatures.columns(self.signature(table)), self.tables()[table].max_times_sampled > 0
        return Writer(self, table, list(columns.values()), is_queue, is_packed=table in self._packed)

    def push(self, seconds: float = 0.0) -> None:
        """Sends the items that are waiting for their chunk to fill, and gives the limiter `seconds` to take them."""
        for writer in list(self._writers.values()):
            writer.wait(0, seconds) if seconds else writer.push()

    def flush(self) -> None:
        """Waits until the server has every priority and, unless `blocking` is off, every item so far."""
        self._wait_for_caller()
        for writer in list(self._writers.values()) if self.blocking else ():
            self._wait_for(writer, 0)

    def _wait_for(self, writer: Writer, unconfirmed: int) -> None:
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
        priorities = _checked(table, priorities)
        self.max_priorities[table] = max(self.max_priorities.get(table, 0.0), float(priorities.max())) or 1.0
        # Not `_wait`, whose `on_wait` may raise: that would end a learner's step halfway, with nothing saved.
        if not self._caller.wait(_PRIORITY_SECONDS):
            _log.warning(f"replay at {self.server_address} is slow to answer, so one batch keeps its old priorities")
            return
        self._caller.submit(self._mutate, table, dict(zip(keys.tolist(), priorities.tolist(), strict=True)))

    def _mutate(self, table: str, updates: dict[int, float]) -> None:
        try:
            self.mutate_priorities(table, updates)
        except RuntimeError as error:  # The connection broke. The learner must finish its step, so that it can save.
            _log.warning(f"one batch keeps its old priorities, as replay did not take them: {error}")

    def snapshot(self) -> None:
        """Has the server save its tables, and waits for as long as it is alive."""
        self.push(0.2)
        self._caller.submit(self.checkpoint)
        try:
            while not self._caller.wait(1.0):
                self._ask(self._client.ServerInfo, on_wait=lambda: None)
        except (RuntimeError, ValueError) as error:
            raise RunError(f"Reverb could not save its tables: {error}") from None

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
        """Endless `ReplaySample`s of `batch_size` items each, in NumPy."""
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
            yield sample._replace(data=packed.unpack(sample.data, signature)) if table in self._packed else sample

    def discard(self, table: str, count: int) -> None:
        """Draws items that nobody will read, to let a rate-limited table take inserts again."""
        for _ in self.sample(table, count, emit_timesteps=False):
            pass

    def close(self) -> None:
        """Ends the datasets and writers. Items that the limiter has not let in are dropped."""
        self._closed.set()
        self._caller.close()
        for dataset in self.datasets:
            dataset.close()
        with self._lock:
            while self._writers:
                self._writers.popitem()[1].close()
        for dataset in self.datasets:
            dataset.join()


def as_client(client: reverb.Client) -> Client:
    """An acmekit client for the same server as a plain `reverb.Client`."""
    return client if isinstance(client, Client) else Client(client.server_address)


def _checked(table: str, priorities: Any) -> np.ndarray:
    # A NaN or negative priority ends Reverb's table thread, and every later call hangs. Infinity spoils its sums.
    values = np.asarray(priorities, np.float64)
    good = np.isfinite(values) & (values >= 0)
    if not good.all():
        raise RunError(
            f"a priority for table {table!r} is {values[~good].flat[0]}; it must be finite and not negative."
        )
    return values
