"""A client of the served memory engine."""

import collections
import contextlib
import itertools
import logging
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NoReturn

import numpy as np
import numpy.typing as npt

from acmekit.errors import AcmekitError, RunError
from acmekit.replay.addresses import ServerGone
from acmekit.replay.client import BaseClient
from acmekit.replay.datasets import Prefetcher
from acmekit.replay.memory.client import refuse_attribute, require_numbers
from acmekit.replay.served import wire
from acmekit.replay.served.batches import BatchFormat
from acmekit.replay.served.link import WAIT_SECONDS, Endpoint, Link
from acmekit.replay.spec import TableInfo, signatures
from acmekit.replay.spec.samples import ReplaySample, concatenate
from acmekit.trees import Nest

_log = logging.getLogger(__name__)

_PRIORITY_SECONDS = 3.0
_CANCEL_SECONDS = 1.0

# Unconfirmed items, as on Reverb. An actor goes on while a chunk travels, but does not run far ahead of a limiter.
_WINDOW = 32
_WIDEST_WINDOW = 256
_WINDOW_BYTES = 2**24


class ServedClient(BaseClient):
    """A `ReplayClient` of a `MemoryServer`. Once that is lost, calls raise `ServerGone`.

    Each table's writer and each dataset has a link of its own, so that a thread which waits holds up no other.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__()
        self.address = endpoint.address
        self.datasets: list[Prefetcher[ReplaySample]] = []
        self.own_signatures: Mapping[str, Nest] = {}
        """The signatures that this process has declared. The server's have only dictionaries, tuples and lists."""
        self._endpoint = endpoint
        self._deduplicate = endpoint.is_remote  # Within a process, samples are handed over without a copy.
        self._link = Link(endpoint)
        self._writers: dict[str, _Writer] = {}
        self._formats: dict[str, BatchFormat] = {}
        self._unconfirmed_update: int | None = None
        self._lock = threading.RLock()
        self._is_closed = False

    def __getattr__(self, name: str) -> NoReturn:
        refuse_attribute(name)

    def _ask(self, kind: str, arrays: Sequence[np.ndarray] = (), **fields: object) -> wire.Message:
        return self._link.reply_to(self._link.post(kind, arrays, **fields), self.on_wait)

    def tables(self) -> dict[str, TableInfo]:
        return {fields["name"]: TableInfo.from_json(fields) for fields in self._ask("tables").fields["tables"]}

    def signature(self, table: str) -> Nest:
        if table not in self._signatures:
            self._set_signature(table, None)
        return self._signatures.get(table)

    def _set_signature(self, table: str, signature: Nest) -> None:
        """Proposes a signature, and takes the one that the table has. Another client's may have come first."""
        if signature is not None:
            require_numbers(table, signatures.columns(signature))
        reply = self._ask("signature", table=table, proposal=signatures.to_json(signature))
        declared = signatures.from_json(reply.fields["signature"])
        if declared is None:
            return
        own = self.own_signatures.get(table)
        if own is not None and list(signatures.columns(own).items()) == list(signatures.columns(declared).items()):
            declared = signatures.as_field_specs(own)
        self._formats[table] = BatchFormat(declared)
        self._signatures[table] = declared

    def bytes_held(self, table: str) -> int:
        return self._ask("bytes_held", table=table).fields["bytes"]

    def explain(self, table: str) -> str:
        info = self.tables()[table]
        # The server leaves items in the table until a whole batch may be drawn.
        how_many = f", but only {info.samples_allowed:,} more" if info.has_ratio and info.can_sample() else ""
        return f"replay at {self.address}, where {info}{how_many}"

    def add_batch(self, table: str, items: Nest, priorities: npt.ArrayLike | None = None) -> None:
        super().add_batch(table, items, priorities)
        if table not in self._writers:
            return
        writer = self._writers[table]
        if self.blocking:
            self._wait_for(writer, writer.window)
        else:
            writer.wait(0, 0.0)  # Takes in the answers that have come.

    def _write(self, table: str, leaves: list[np.ndarray], priorities: np.ndarray) -> None:
        with self._lock:
            if table not in self._writers:
                info = self.tables()[table]
                self._writers[table] = _Writer(self._new_link(), info, self._formats[table])
        self._writers[table].write(leaves, priorities)

    def _new_link(self) -> Link:
        if self._is_closed:
            raise RunError("the connection to replay is closed")
        return Link(self._endpoint)

    def _wait_for(self, writer: "_Writer", unconfirmed: int) -> None:
        if writer.wait(unconfirmed, 0.0):
            return
        self.on_wait()
        self._wait(lambda: writer.wait(unconfirmed, WAIT_SECONDS), lambda: f"insert into {self.explain(writer.table)}")

    def push(self, seconds: float = 0.0) -> bool:
        return all(writer.wait(0, seconds) for writer in list(self._writers.values()))

    def flush(self) -> None:
        self.tables()  # It is answered after the priorities, which went the same way.
        if self.blocking:
            for writer in list(self._writers.values()):
                self._wait_for(writer, 0)

    def update_priorities(self, table: str, keys: np.ndarray, priorities: npt.ArrayLike) -> None:
        keys, priorities = self._checked_update(table, keys, priorities)
        # Neither `on_wait` nor a lost server may raise here: that would end a learner's step halfway, unsaved.
        with self._lock, contextlib.suppress(ServerGone):
            self.signature(table)
            if self._has_taken_last_update():
                self._unconfirmed_update = self._link.post("update", [keys, priorities], table=table)
            else:
                _log.warning(f"replay at {self.address} is slow to answer, so one batch keeps its old priorities")

    def _has_taken_last_update(self) -> bool:
        request, self._unconfirmed_update = self._unconfirmed_update, None
        if request is None or self._link.wait([request], _PRIORITY_SECONDS):
            return True
        self._unconfirmed_update = request
        return False

    def mutate_priorities(
        self, table: str, updates: Mapping[int, float] | None = None, deletes: Iterable[int] | None = None
    ) -> None:
        """Deletes items and then sets priorities, both by key, as `reverb.Client`'s method does."""
        updates = updates or {}
        priorities = self.checked_priorities(table, list(updates.values()), len(updates))
        deleted = np.fromiter(() if deletes is None else deletes, np.uint64)
        self._ask("mutate", [np.fromiter(updates, np.uint64), priorities, deleted], table=table)

    def reset(self, table: str) -> None:
        self._ask("reset", table=table)

    def snapshot(self) -> None:
        """Has the server save its tables, and waits for as long as it is alive."""
        self.push(0.2)
        fields = self._link.reply_to(self._link.post("snapshot"), on_wait=lambda: None).fields
        if "errno" in fields:
            raise OSError(fields["errno"], fields["strerror"], fields["filename"])

    def draw(self, table: str, count: int) -> list[ReplaySample]:
        if self.signature(table) is None or count < 1:
            return []
        batch_format = self._formats[table]
        reply = self._ask("draw", table=table, count=min(count, batch_format.max_items), deduplicate=self._deduplicate)
        return batch_format.decode_samples(reply, self._deduplicate)

    def discard(self, table: str, count: int) -> None:
        self.draw(table, count)

    def dataset(self, table: str, batch_size: int) -> Prefetcher[ReplaySample]:
        self.signature(table)
        closed = threading.Event()
        with self._lock:
            batches = self._read(self._new_link(), table, batch_size, closed)
            dataset = Prefetcher(batches, lambda: f"samples of {self.explain(table)}", on_close=closed.set)
            self.datasets = [*(each for each in self.datasets if not each.has_ended), dataset]
        return dataset

    def _read(self, link: Link, table: str, batch_size: int, closed: threading.Event) -> Iterator[ReplaySample]:
        with contextlib.closing(link):
            while self.signature(table) is None:
                if closed.wait(WAIT_SECONDS):
                    return
            # Reading ahead hides the network's delay, but would make the items of a queue older.
            reads_ahead = self._endpoint.is_remote and not self.tables()[table].max_times_sampled
            try:
                yield from self._read_batches(link, table, batch_size, reads_ahead, closed)
            finally:
                with contextlib.suppress(AcmekitError):
                    link.wait([link.post("cancel")], _CANCEL_SECONDS)

    def _read_batches(
        self, link: Link, table: str, batch_size: int, reads_ahead: bool, closed: threading.Event
    ) -> Iterator[ReplaySample]:
        """Batches, until `closed` is set. With `reads_ahead`, the server samples the next while one is on its way."""
        batch_format = self._formats[table]
        # A batch that is too large for one reply takes several requests.
        step = batch_format.max_items
        counts = [min(step, batch_size - start) for start in range(0, batch_size, step)]
        requests = (
            link.post("sample", table=table, count=count, deduplicate=self._deduplicate)
            for count in itertools.cycle(counts)
        )
        in_flight = collections.deque([next(requests)] if reads_ahead else [])
        while True:
            parts = []
            for _ in counts:
                in_flight.append(next(requests))
                request = in_flight.popleft()
                while not (replies := link.wait([request], WAIT_SECONDS)):
                    if closed.is_set():
                        return
                parts += batch_format.decode_samples(replies[request], self._deduplicate)
            yield concatenate(parts)

    def close(self) -> None:
        """Ends the datasets and writers. Items that have reached the server are let in when its limiter allows."""
        with self._lock:
            self._is_closed = True
        for dataset in self.datasets:
            dataset.close()
        for writer in self._writers.values():
            writer.close()
        for dataset in self.datasets:
            dataset.join()
        self._link.close()


class _Writer:
    """Sends one table's items over a link of its own, and counts those that the limiter has not let in.

    Attributes:
        window: How many items may be unconfirmed before their writer should wait.
    """

    def __init__(self, link: Link, table: TableInfo, batch_format: BatchFormat) -> None:
        self.table = table.name
        affordable = _WINDOW_BYTES // batch_format.item_bytes
        self.window = _WINDOW if table.has_ratio else max(_WINDOW, min(_WIDEST_WINDOW, affordable))
        self._link = link
        self._format = batch_format
        self._requests: collections.deque[tuple[int, int]] = collections.deque()
        """The id and the number of items of each insert that has no answer yet, oldest first."""
        self._unconfirmed = 0
        self._lock = threading.Lock()

    def write(self, leaves: Sequence[np.ndarray], priorities: np.ndarray) -> None:
        """Sends a batch as one message, or as several if it is larger than one may be."""
        leaves = [leaf.astype(dtype, copy=False) for leaf, dtype in zip(leaves, self._format.dtypes, strict=True)]
        item_bytes = wire.sample_bytes(sum(leaf.nbytes for leaf in leaves) // len(priorities))
        wire.require_within_limit(item_bytes, f"one item of table {self.table!r}")
        step = max(1, wire.MAX_MESSAGE_BYTES // 2 // item_bytes)  # With room to spare for the frames' numbers.
        with self._lock:
            for start in range(0, len(priorities), step):
                part = slice(start, start + step)
                arrays = [priorities[part], *self._format.encode_insert([leaf[part] for leaf in leaves])]
                self._requests.append((self._link.post("insert", arrays, table=self.table), len(arrays[0])))
                self._unconfirmed += len(arrays[0])

    def wait(self, unconfirmed: int, seconds: float) -> bool:
        """Whether at most this many items are still to be let in, after waiting up to `seconds` for each answer."""
        with self._lock:
            while self._unconfirmed > unconfirmed:
                request, count = self._requests[0]
                replies = self._link.replies([request], seconds)
                if not replies:
                    return False
                self._requests.popleft()
                self._unconfirmed -= count
                wire.raise_if_refused(replies[request])
        return True

    def close(self) -> None:
        self._link.close()
