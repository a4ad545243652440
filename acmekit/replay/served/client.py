"""A client of the served memory engine."""

import contextlib
import logging
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NoReturn

import numpy as np
import numpy.typing as npt

from acmekit.errors import RunError
from acmekit.replay import signatures
from acmekit.replay.addresses import ServerGone
from acmekit.replay.client import BaseClient
from acmekit.replay.memory.client import refuse_attribute, require_numbers
from acmekit.replay.prefetch import STALL_SECONDS, Prefetcher
from acmekit.replay.protocols import Element
from acmekit.replay.samples import ReplaySample
from acmekit.replay.served.link import WAIT_SECONDS, Endpoint, Link
from acmekit.replay.served.reader import SampleFormat, read_batches
from acmekit.replay.served.wire import Message
from acmekit.replay.served.writer import Writer
from acmekit.replay.spec import TableInfo
from acmekit.system.timers import Interval
from acmekit.trees import Nest

_log = logging.getLogger(__name__)

_PRIORITY_SECONDS = 3.0


class ServedClient(BaseClient):
    """A connection to a `MemoryServer`. Once that is lost, calls raise `ServerGone`.

    Each table's writer and each dataset has a link of its own, so that a thread which waits holds up no other.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__()
        self.address = endpoint.address
        self.datasets: list[Prefetcher[ReplaySample]] = []
        self.own_signatures: Mapping[str, Nest] = {}
        """Those that this process has declared. One from the server has only dictionaries, tuples and lists."""
        self._endpoint = endpoint
        self._link = Link(endpoint)
        self._writers: dict[str, Writer] = {}
        self._formats: dict[str, SampleFormat] = {}
        self._unconfirmed_update: int | None = None
        self._lock = threading.RLock()
        self._is_closed = False

    def __getattr__(self, name: str) -> NoReturn:
        refuse_attribute(name)

    def _ask(self, kind: str, arrays: Sequence[np.ndarray] = (), **fields: object) -> Message:
        return self._link.reply_to(self._link.post(kind, arrays, **fields), self.on_wait)

    def tables(self) -> dict[str, TableInfo]:
        """Each table's settings and counts. Signatures are left out, as on Reverb; see `signature`."""
        return {fields["name"]: TableInfo(**fields) for fields in self._ask("tables").fields["tables"]}

    def signature(self, table: str) -> Nest:
        """The table's signature; without one, that of the first item that anyone wrote; until then, None."""
        if table not in self._signatures:
            self._declare(table, None)
        return self._signatures.get(table)

    def _make_signature(self, spec: Nest) -> Nest:
        return signatures.build(spec)

    def _declare(self, table: str, signature: Nest) -> None:
        """Proposes a signature, and takes the one that the table has. Another client's may have come first."""
        if signature is not None:
            require_numbers(table, signatures.columns(signature))
        reply = self._ask("signature", table=table, proposal=signatures.to_json(signature))
        declared = signatures.from_json(reply.fields["signature"])
        if declared is None:
            return
        own = self.own_signatures.get(table)
        if own is not None and list(signatures.columns(own).items()) == list(signatures.columns(declared).items()):
            declared = signatures.with_own_types(own)
        self._formats[table] = SampleFormat(declared, is_packed=self._endpoint.is_remote)
        self._signatures[table] = declared

    def bytes_held(self, table: str) -> int:
        """The size of a table's items, as they are stored."""
        return self._ask("bytes_held", table=table).fields["bytes"]

    def explain(self, table: str) -> str:
        """Where a table is, what it holds and what its limiter allows, for a message about a wait."""
        info = self.tables()[table]
        # The server leaves items in the table until a whole batch may be drawn.
        how_many = f", but only {info.samples_allowed:,} more" if info.has_ratio and info.can_sample() else ""
        return f"replay at {self.address}, where {info}{how_many}"

    def add_batch(self, table: str, items: Nest, priorities: npt.ArrayLike | None = None) -> None:
        """Inserts one item for each row of `items`. Unless `blocking` is off, it waits while the limiter blocks."""
        super().add_batch(table, items, priorities)
        if table not in self._writers:
            return
        if self.blocking:
            self._wait_for(self._writers[table], self._writers[table].window)
        else:
            self._writers[table].wait(0, 0.0)

    def _write(self, table: str, leaves: list[np.ndarray], priorities: np.ndarray) -> None:
        with self._lock:
            if table not in self._writers:
                columns = signatures.columns(self._signatures[table]).values()
                can_block = self.tables()[table].has_ratio
                self._writers[table] = Writer(self._new_link(), table, columns, can_block)
        self._writers[table].write(leaves, priorities)

    def _new_link(self) -> Link:
        if self._is_closed:
            raise RunError("the connection to replay is closed")
        return Link(self._endpoint)

    def _wait_for(self, writer: Writer, unconfirmed: int) -> None:
        if writer.wait(unconfirmed, 0.0):
            return
        report = Interval(STALL_SECONDS)
        while True:
            self.on_wait()
            if writer.wait(unconfirmed, WAIT_SECONDS):
                return
            if report.is_due():
                _log.warning(f"still waiting to insert into {self.explain(writer.table)}")

    def push(self, seconds: float = 0.0) -> bool:
        """True if every item has arrived within `seconds`. None waits in the client."""
        return all(writer.wait(0, seconds) for writer in list(self._writers.values()))

    def flush(self) -> None:
        """Waits until the server has every priority and, unless `blocking` is off, every item so far."""
        self.tables()  # It is answered after the priorities, which went the same way.
        if self.blocking:
            for writer in list(self._writers.values()):
                self._wait_for(writer, 0)

    def update_priorities(self, table: str, keys: np.ndarray, priorities: npt.ArrayLike) -> None:
        """Gives sampled items new priorities, in the background. Items that have left the table are skipped."""
        keys, priorities = self._note_priorities(table, keys, priorities)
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
        """Empties a table and restarts its limiter."""
        self._ask("reset", table=table)

    def snapshot(self) -> None:
        """Has the server save its tables, and waits for as long as it is alive."""
        self.push(0.2)
        fields = self._link.reply_to(self._link.post("snapshot"), on_wait=lambda: None).fields
        if "errno" in fields:
            raise OSError(fields["errno"], fields["strerror"], fields["filename"])

    def draw(self, table: str, count: int) -> list[ReplaySample]:
        """Up to `count` items, in parts, without waiting for the limiter and without reading ahead."""
        if self.signature(table) is None or count < 1:
            return []
        sample_format = self._formats[table]
        count = min(count, sample_format.most_items)
        return sample_format.parts_in(self._ask("draw", table=table, count=count, packed=sample_format.is_packed))

    def discard(self, table: str, count: int) -> None:
        """Draws items that nobody will read, so that a rate-limited table takes inserts again."""
        self.draw(table, count)

    def dataset(self, table: str, batch_size: int) -> Prefetcher[ReplaySample]:
        """Endless samples of `batch_size` items each, as NumPy arrays, read one ahead in a thread."""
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
            yield from read_batches(link, table, self._formats[table], batch_size, reads_ahead, closed)

    def prefetch(self, source: Iterable[Element]) -> Prefetcher[Element]:
        """Reads any iterable over this client's datasets ahead in a thread."""
        return source if isinstance(source, Prefetcher) else Prefetcher(source)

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
