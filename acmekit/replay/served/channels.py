"""Named channels of bytes, which the server keeps beside its tables for the messages between nodes."""

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from acmekit.errors import UsageError
from acmekit.replay.served.wire import Request


class ChannelSpec(NamedTuple):
    """How a channel keeps its messages."""

    name: str
    queue_size: int | None = None
    """Senders wait while it holds this many. With None it holds one message, which the next replaces."""
    is_read_once: bool = True
    """Whether a message leaves when it is received."""


class _Channel:
    def __init__(self, spec: ChannelSpec) -> None:
        self.spec = spec
        self.messages: collections.deque[np.ndarray] = collections.deque(maxlen=spec.queue_size or 1)
        self.sent = 0
        self.received = 0
        self.senders: collections.deque[Request] = collections.deque()
        self.receivers: list[Request] = []

    def advance(self) -> None:
        """Answers the waiting requests that can be answered."""
        self._admit()
        if self.messages:
            self.receivers = [receiver for receiver in self.receivers if not self._try_to_answer(receiver)]

    def _admit(self) -> None:
        while self.senders and len(self.messages) != self.spec.queue_size:
            sender = self.senders.popleft()
            self.messages.append(sender.arrays[0])
            self.sent += 1
            sender.answer()

    def _try_to_answer(self, receiver: Request) -> bool:
        count = receiver.fields["count"]
        has_seen_it = not self.spec.is_read_once and receiver.fields["seen"] == self.sent
        if has_seen_it or len(self.messages) < count:
            return False
        # A message stays for the next receiver if this one has gone, as an actor that was killed has.
        if receiver.answer({"sent": self.sent}, [self.messages[index] for index in range(count)]):
            self.received += count
            if self.spec.is_read_once:
                for _ in range(count):
                    self.messages.popleft()
                self._admit()
        return True


class ServedChannels:
    """The server's side of the channels. `handlers` has a function for each kind of request."""

    def __init__(self, specs: Sequence[ChannelSpec]) -> None:
        self._channels = {spec.name: _Channel(spec) for spec in specs}
        self.handlers: dict[str, Callable[[Request], None]] = {
            "traffic": self._traffic,
            "send": self._send,
            "receive": self._receive,
        }

    def _channel(self, request: Request) -> _Channel:
        name = request.fields["channel"]
        if name not in self._channels:
            raise UsageError(f"replay has no channel {name!r:.80}.\nStart `acmekit serve` on this run's directory.")
        return self._channels[name]

    def _traffic(self, request: Request) -> None:
        counts = {name: (len(each.messages), each.sent, each.received) for name, each in self._channels.items()}
        request.answer({"traffic": counts})

    def _send(self, request: Request) -> None:
        """Takes one message, and answers once the channel holds it."""
        channel = self._channel(request)
        if len(request.arrays) != 1:
            raise ValueError(f"a message is one array, not {len(request.arrays)}")
        channel.senders.append(request)
        channel.advance()

    def _receive(self, request: Request) -> None:
        """Answers with `count` messages. Where they are read again, it waits until more than `seen` were sent."""
        channel = self._channel(request)
        request.fields |= {"count": int(request.fields["count"]), "seen": int(request.fields["seen"])}
        if not 0 < request.fields["count"] <= (channel.spec.queue_size or 1):
            raise ValueError(f"channel {channel.spec.name} can never hold {request.fields['count']} messages")
        channel.receivers.append(request)
        channel.advance()
