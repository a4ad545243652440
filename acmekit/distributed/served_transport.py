"""The control plane's transport on the served memory engine, whose server answers as soon as it has a message."""

import collections
from collections.abc import Callable, Collection

import numpy as np

from acmekit.distributed import control
from acmekit.replay.served import wire
from acmekit.replay.served.link import Link
from acmekit.replay.served.wire import Message


class ServedTransport:
    """Sends and receives over a link. While a call waits long, it calls `on_wait`, which may raise to give up."""

    def __init__(self, link: Link, on_wait: Callable[[], None]) -> None:
        self._link = link
        self._on_wait = on_wait
        self._seen = collections.defaultdict[str, int](int)
        self._requests: dict[str, int] = {}
        """For each channel, the request that stands at the server until there is news."""
        self._weights_request: int | None = None

    def _ask(self, kind: str, **fields: object) -> Message:
        return self._link.reply_to(self._link.post(kind, (), **fields), self._on_wait)

    def traffic(self) -> dict[str, control.Traffic]:
        """The counts of every channel that exists, by name."""
        return {name: control.Traffic(*counts) for name, counts in self._ask("traffic").fields["traffic"].items()}

    def send(self, channel: str, content: bytes) -> None:
        """Sends one message, and waits until the channel holds it. For weights, it waits only for those before."""
        wire.require_within_limit(len(content), f"a message on {channel}")
        request = self._link.post("send", [np.frombuffer(content, np.uint8)], channel=channel)
        if channel == control.VARIABLES.name:  # The learner sends them after nearly every step.
            if self._weights_request is not None:
                self._link.reply_to(self._weights_request, self._on_wait)
            self._weights_request = request
        else:
            self._link.reply_to(request, self._on_wait)

    def receive(self, channel: str, count: int) -> list[bytes]:
        """Waits for this many messages, and returns them."""
        return [array.tobytes() for array in self._ask("receive", channel=channel, count=count, seen=0).arrays]

    def news(self, channels: Collection[str], seconds: float) -> dict[str, bytes]:
        """A new message of each of these channels that has one, after waiting up to `seconds` for any."""
        for channel in channels:
            if channel not in self._requests:
                self._requests[channel] = self._link.post("receive", channel=channel, count=1, seen=self._seen[channel])
        replies = self._link.wait([self._requests[channel] for channel in channels], seconds)
        found = {}
        for channel in channels:
            if reply := replies.get(self._requests[channel]):
                del self._requests[channel]
                self._seen[channel] = reply.fields["sent"]
                found[channel] = reply.arrays[0].tobytes()
        return found
