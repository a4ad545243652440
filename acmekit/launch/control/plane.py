"""Typed channels between nodes, and their implementation on each replay engine."""

import abc
import collections
import dataclasses
import time
from collections.abc import Callable, Collection
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from acmekit import replay
from acmekit.launch.control import messages
from acmekit.replay.served import wire
from acmekit.replay.served.link import Link
from acmekit.runs import channels
from acmekit.training.weights import PolicySnapshot

SHORTEST_WEIGHTS_PAUSE = 0.02

_MAX_WEIGHTS_PER_SECOND = 400

Message = TypeVar("Message", bound=messages.Message)


@dataclasses.dataclass(frozen=True)
class Channel(Generic[Message]):
    """A named stream of one type of message."""

    name: str
    decode: Callable[[bytes], Message]


VARIABLES = Channel(channels.VARIABLES, messages.decode_weights)
"""The newest weights, which anyone may read any number of times."""
STATUS = Channel(channels.STATUS, messages.decode_status)
"""The newest status, which anyone may read any number of times."""
EVALUATION = Channel(channels.EVALUATION, messages.decode_weights)
"""The weights that the evaluator should try next. They are read once, and newer ones replace unread ones."""
REPORTS: Channel[messages.Report] = Channel(channels.REPORTS, messages.decode_report)
"""A queue of reports to the learner."""


def lockstep_channel(actor: int) -> Channel[PolicySnapshot]:
    """A queue of one version of the weights, for one actor. Sending waits until the version before has been read."""
    return Channel(channels.lockstep_name(actor), messages.decode_weights)


def weights_pause(num_actors: int) -> float:
    """The least time between versions of the weights, which limits how many all the actors together are sent."""
    return max(SHORTEST_WEIGHTS_PAUSE, num_actors / _MAX_WEIGHTS_PER_SECOND)


class Traffic(NamedTuple):
    """How many messages a channel holds, has ever been sent, and has handed out."""

    held: int
    sent: int
    received: int


class ControlPlane(abc.ABC):
    """One thread's access to the channels."""

    @abc.abstractmethod
    def traffic(self) -> dict[str, Traffic]:
        """The counts of every channel that exists, by name. Look here first, as `receive` waits on an empty one."""

    @abc.abstractmethod
    def send(self, channel: Channel[Message], message: Message) -> None:
        """Sends a message. It waits while the channel is a full queue."""

    def receive(self, channel: Channel[Message]) -> Message:
        return self.receive_many(channel, 1)[0]

    @abc.abstractmethod
    def receive_many(self, channel: Channel[Message], count: int) -> list[Message]:
        """Waits for this many messages, and returns them."""

    @abc.abstractmethod
    def poll(self, watched: Collection[Channel[Any]], seconds: float) -> dict[Channel[Any], Any]:
        """Waits up to `seconds` for messages that `poll` has not yet returned, and returns one for each channel."""


class ServedControlPlane(ControlPlane):
    """The channels of the memory engine's server, which answers a request as soon as it has a message.

    While a call waits long, it calls `on_wait`, which may raise to give up.
    """

    def __init__(self, link: Link, on_wait: Callable[[], None]) -> None:
        self._link = link
        self._on_wait = on_wait
        self._seen = collections.defaultdict[str, int](int)
        self._long_polls: dict[str, int] = {}
        """For each channel, the request that waits at the server for a new message."""
        self._weights_in_flight: int | None = None

    def _ask(self, kind: str, **fields: object) -> wire.Message:
        return self._link.reply_to(self._link.post(kind, (), **fields), self._on_wait)

    def traffic(self) -> dict[str, Traffic]:
        return {name: Traffic(*counts) for name, counts in self._ask("traffic").fields["traffic"].items()}

    def send(self, channel: Channel[Message], message: Message) -> None:
        content = messages.encode(message)
        wire.require_within_limit(len(content), f"a message on {channel.name}")
        request = self._link.post("send", [np.frombuffer(content, np.uint8)], channel=channel.name)
        if channel.name != VARIABLES.name:
            self._link.reply_to(request, self._on_wait)
            return
        # The learner sends weights after nearly every step, so it waits only for those that it sent before.
        if self._weights_in_flight is not None:
            self._link.reply_to(self._weights_in_flight, self._on_wait)
        self._weights_in_flight = request

    def receive_many(self, channel: Channel[Message], count: int) -> list[Message]:
        reply = self._ask("receive", channel=channel.name, count=count, seen=0)
        return [channel.decode(array.tobytes()) for array in reply.arrays]

    def poll(self, watched: Collection[Channel[Any]], seconds: float) -> dict[Channel[Any], Any]:
        names = [channel.name for channel in watched]
        for name in names:
            if name not in self._long_polls:
                self._long_polls[name] = self._link.post("receive", channel=name, count=1, seen=self._seen[name])
        replies = self._link.wait([self._long_polls[name] for name in names], seconds)
        found = {}
        for channel in watched:
            if reply := replies.get(self._long_polls[channel.name]):
                del self._long_polls[channel.name]
                self._seen[channel.name] = reply.fields["sent"]
                found[channel] = channel.decode(reply.arrays[0].tobytes())
        return found


class ReverbControlPlane(ControlPlane):
    """The channels on Reverb, where each is a table of byte strings.

    Reverb cannot wait for an item that is newer than one which was read. So `poll` sleeps for `poll_seconds`, whatever
    it is asked to wait, and then looks once.
    """

    def __init__(self, client: "replay.Client", poll_seconds: float) -> None:
        self._client = client
        self._poll_seconds = poll_seconds
        self._seen: dict[str, int] = {}

    def traffic(self) -> dict[str, Traffic]:
        return {
            name: Traffic(held=table.size, sent=table.inserts, received=table.samples)
            for name, table in self._client.tables().items()
            if name.startswith(channels.PREFIX)
        }

    def send(self, channel: Channel[Message], message: Message) -> None:
        self._client.send(channel.name, messages.encode(message))

    def receive_many(self, channel: Channel[Message], count: int) -> list[Message]:
        return [channel.decode(content) for content in self._client.receive(channel.name, count)]

    def poll(self, watched: Collection[Channel[Any]], seconds: float) -> dict[Channel[Any], Any]:
        time.sleep(self._poll_seconds)
        traffic = self.traffic()
        found = {}
        for channel in watched:
            held, sent, _ = traffic[channel.name]
            is_new = channels.spec_of(channel.name).is_read_once or sent != self._seen.get(channel.name)
            if held and is_new:
                found[channel] = self.receive(channel)
            self._seen[channel.name] = sent
        return found
