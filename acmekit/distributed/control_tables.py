"""The control plane's transport on Reverb: each channel is a table of byte strings, beside the builder's tables."""

from acmekit import replay
from acmekit.distributed import control
from acmekit.replay.limiter import RateLimiter
from acmekit.replay.reverb.conversion import message_signature
from acmekit.replay.spec import Selector, TableSpec
from acmekit.replay.tables import make_table

_MOST_WAITING_REPORTS = 10_000


def make_control_table(name: str) -> "replay.Table":
    """The table behind a channel. Snapshots hold these tables too, so their settings are part of the run format."""
    signature = message_signature()
    if name in (control.VARIABLES.name, control.STATUS.name, control.EVALUATION.name):
        newest_only = TableSpec(
            name=name,
            sampler=Selector("Lifo"),
            remover=Selector("Fifo"),
            max_size=1,
            limiter=RateLimiter(samples_per_insert=1, min_size_to_sample=1),
            max_times_sampled=1 if name == control.EVALUATION.name else 0,
            signature=signature,
        )
        return make_table(newest_only)
    size = _MOST_WAITING_REPORTS if name == control.REPORTS.name else 1
    return replay.Table.queue(name, size, signature=signature)


class TableTransport:
    """Sends and receives through a client of the server that has the control tables."""

    def __init__(self, client: "replay.Client") -> None:
        self._client = client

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
