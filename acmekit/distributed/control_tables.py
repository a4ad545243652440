"""The control plane's transport on Reverb: each channel is a table of byte strings, beside the builder's tables."""

import time
from collections.abc import Collection

from acmekit import replay
from acmekit.distributed import control
from acmekit.replay.limiter import RateLimiter
from acmekit.replay.reverb.conversion import message_signature
from acmekit.replay.spec import Selector, TableSpec
from acmekit.replay.tables import make_table


def make_control_table(name: str) -> "replay.Table":
    """The table behind a channel. Snapshots hold these tables too, so their settings are part of the run format."""
    signature = message_signature()
    channel = control.spec_of(name)
    if channel.queue_size:
        return replay.Table.queue(name, channel.queue_size, signature=signature)
    newest_only = TableSpec(
        name=name,
        sampler=Selector("Lifo"),
        remover=Selector("Fifo"),
        max_size=1,
        limiter=RateLimiter(samples_per_insert=1, min_size_to_sample=1),
        max_times_sampled=1 if channel.is_read_once else 0,
        signature=signature,
    )
    return make_table(newest_only)


class TableTransport:
    """Sends and receives through a client of the server that has the control tables.

    Reverb cannot wait for an item that is newer than one which was read, so `news` asks every `poll_seconds`.
    """

    def __init__(self, client: "replay.Client", poll_seconds: float = 0.1) -> None:
        self._client = client
        self._poll_seconds = poll_seconds
        self._seen: dict[str, int] = {}

    def traffic(self) -> dict[str, control.Traffic]:
        """The counts of every channel that exists, by name."""
        return {
            name: control.Traffic(held=table.size, sent=table.inserts, received=table.samples)
            for name, table in self._client.tables().items()
            if name.startswith(control.PREFIX)
        }

    def send(self, channel: str, content: bytes) -> None:
        """Sends one message, and waits until the server has it."""
        self._client.send(channel, content)

    def receive(self, channel: str, count: int) -> list[bytes]:
        """Waits for this many messages, and returns them."""
        return self._client.receive(channel, count)

    def news(self, channels: Collection[str], seconds: float) -> dict[str, bytes]:
        """A new message of each of these channels that has one. It looks once, after a pause, whatever `seconds` is."""
        time.sleep(self._poll_seconds)
        traffic = self.traffic()
        found = {}
        for channel in channels:
            held, sent, _ = traffic[channel]
            if held and (control.spec_of(channel).is_read_once or sent != self._seen.get(channel)):
                (found[channel],) = self.receive(channel, 1)
            self._seen[channel] = sent
        return found
