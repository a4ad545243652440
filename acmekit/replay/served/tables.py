"""The server's side of the tables. An insert or a sample that a limiter blocks is answered once it is allowed."""

import collections
import dataclasses
from collections.abc import Callable

from acmekit.replay import signatures
from acmekit.replay.memory.client import MemoryClient
from acmekit.replay.memory.images import Rows
from acmekit.replay.samples import SampleInfo
from acmekit.replay.served import wire
from acmekit.replay.served.repeats import Repeats
from acmekit.replay.served.requests import Request
from acmekit.system.timers import Stopwatch


class _Reader:
    """A request for a batch, and the parts that have been drawn for it."""

    def __init__(self, request: Request, count: int) -> None:
        self.request = request
        self.missing = count
        self._parts: list[tuple[SampleInfo, Rows]] = []

    def draw(self, tables: MemoryClient) -> None:
        """Takes as many of the missing items as the limiter allows."""
        fields = self.request.fields
        for info, rows in tables.draw_columns(fields["table"], self.missing, bool(fields.get("packed"))):
            self._parts.append((info, rows))
            self.missing -= len(info.key)

    def answer(self) -> None:
        """Replies with the items that it has."""
        arrays = [array for info, rows in self._parts for array in (*info, *rows)]
        self.request.answer({"parts": len(self._parts)}, arrays)


class _Waiting:
    """The requests that wait for one table's limiter, oldest first."""

    def __init__(self) -> None:
        self.writers: collections.deque[Request] = collections.deque()
        self.readers: collections.deque[_Reader] = collections.deque()
        self.inserts_waited = Stopwatch()
        self.samples_waited = Stopwatch()


class ServedTables:
    """Carries out requests on a client's own tables. `handlers` has a function for each kind of request."""

    def __init__(self, tables: MemoryClient) -> None:
        self._tables = tables
        self._waiting = {name: _Waiting() for name in tables.tables()}
        self._repeats: dict[str, Repeats] = {}
        self.handlers: dict[str, Callable[[Request], None]] = {
            "tables": self._describe,
            "bytes_held": self._bytes_held,
            "signature": self._signature,
            "insert": self._insert,
            "sample": self._sample,
            "cancel": self._cancel,
            "draw": self._draw,
            "update": self._update,
            "mutate": self._mutate,
            "reset": self._reset,
            "snapshot": self._snapshot,
        }

    def _describe(self, request: Request) -> None:
        described = []
        for name, info in self._tables.tables().items():
            fields = {field.name: getattr(info, field.name) for field in dataclasses.fields(info)}
            fields["signature"] = None
            fields["inserts_waited"] = self._waiting[name].inserts_waited.seconds()
            fields["samples_waited"] = self._waiting[name].samples_waited.seconds()
            described.append(fields)
        request.answer({"tables": described})

    def _bytes_held(self, request: Request) -> None:
        request.answer({"bytes": self._tables.bytes_held(request.fields["table"])})

    def _signature(self, request: Request) -> None:
        """Answers with a table's signature. A table that has none takes the request's `proposal`, if there is one."""
        table, proposal = request.fields["table"], request.fields["proposal"]
        if proposal is not None and self._tables.signature(table) is None:
            self._tables.expect_items(table, signatures.from_json(proposal))
        request.answer({"signature": signatures.to_json(self._tables.signature(table))})

    def _insert(self, request: Request) -> None:
        table = request.fields["table"]
        priorities, *arrays = request.arrays
        if table not in self._repeats:
            signature = self._tables.signature(table)
            if signature is None:
                raise ValueError("an insert came before the table's signature")
            self._repeats[table] = Repeats(signatures.columns(signature).values())
        rows = self._repeats[table].read(arrays, len(priorities))
        self._tables.insert_checked(table, rows, self._tables.checked_priorities(table, priorities, len(priorities)))
        request.arrays = ()
        self._waiting[table].writers.append(request)
        self._advance()

    def _count(self, request: Request) -> int:
        """The items that a request asks for, which must fit into a reply."""
        count = int(request.fields["count"])
        size = count * wire.sample_bytes(self._tables.item_bytes(request.fields["table"]))
        wire.require_within_limit(size, f"a sample of {count:,} items")
        if count < 1:
            raise ValueError(f"a sample of {count} items was asked for")
        return count

    def _sample(self, request: Request) -> None:
        reader = _Reader(request, self._count(request))
        self._waiting[request.fields["table"]].readers.append(reader)
        self._advance()

    def _cancel(self, request: Request) -> None:
        """Forgets the samples that this link has asked for, so that they take no items from others."""
        for waiting in self._waiting.values():
            waiting.readers = collections.deque(each for each in waiting.readers if each.request.peer != request.peer)
        self._advance()
        request.answer()

    def _draw(self, request: Request) -> None:
        """Answers at once, with as many of the items as the limiter allows."""
        reader = _Reader(request, self._count(request))
        reader.draw(self._tables)
        self._advance()
        reader.answer()

    def _update(self, request: Request) -> None:
        keys, priorities = request.arrays
        self._tables.update_priorities(request.fields["table"], keys, priorities)
        request.answer()

    def _mutate(self, request: Request) -> None:
        keys, priorities, deletes = (array.tolist() for array in request.arrays)
        self._tables.mutate_priorities(request.fields["table"], dict(zip(keys, priorities, strict=True)), deletes)
        self._advance()
        request.answer()

    def _reset(self, request: Request) -> None:
        self._tables.reset(request.fields["table"])
        self._advance()
        request.answer()

    def _snapshot(self, request: Request) -> None:
        try:
            self._tables.snapshot()
        except OSError as error:
            request.answer({"errno": error.errno, "strerror": error.strerror, "filename": error.filename})
        else:
            request.answer()

    def _advance(self) -> None:
        """Answers the requests that the limiters now allow. An insert into one table may free a side table's reader."""
        for table, waiting in self._waiting.items():
            while waiting.readers and self._try_to_answer(table, waiting.readers[0]):
                waiting.readers.popleft()
            while len(waiting.writers) > self._tables.blocked_batches(table):
                waiting.writers.popleft().answer()
            waiting.inserts_waited.note(bool(waiting.writers))
            waiting.samples_waited.note(bool(waiting.readers))

    def _try_to_answer(self, table: str, reader: _Reader) -> bool:
        if self._tables.can_wait_for_all(table, reader.missing):  # One draw costs far less than many small ones.
            return False
        try:
            reader.draw(self._tables)
        except (ValueError, MemoryError) as error:  # As for items of different lengths. It is this reader's to hear.
            reader.request.refuse(error)
            return True
        if not reader.missing:
            reader.answer()
        return not reader.missing
