"""The control plane: typed channels between nodes, over any transport of bytes."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from acmekit.distributed import messages
from acmekit.replay.served.channels import ChannelSpec
from acmekit.runs.options import RunOptions
from acmekit.training.weights import HeldVariables

PREFIX = "acmekit/"
SHORTEST_WEIGHTS_PAUSE = 0.02

_MOST_WAITING_REPORTS = 10_000

Message = TypeVar("Message", bound=messages.Message)


@dataclasses.dataclass(frozen=True)
class Channel(Generic[Message]):
    """A named stream of one type of message."""

    name: str
    decode: Callable[[bytes], Message]


VARIABLES = Channel(PREFIX + "variables", messages.decode_weights)
"""The newest weights, which anyone may read any number of times."""
STATUS = Channel(PREFIX + "status", messages.decode_status)
"""The newest status, which anyone may read any number of times."""
EVALUATION = Channel(PREFIX + "evaluation", messages.decode_weights)
"""The weights that the evaluator should try next. They are read once, and newer ones replace unread ones."""
REPORTS: Channel[messages.Report] = Channel(PREFIX + "statistics", messages.decode_report)
"""A queue of reports to the learner."""


def lockstep_channel(actor: int) -> Channel[HeldVariables]:
    """A queue of one version of the weights, for one actor. Sending waits until the version before has been read."""
    return Channel(f"{VARIABLES.name}/{actor}", messages.decode_weights)


def channel_names(options: RunOptions) -> list[str]:
    """The channels of a run with these options."""
    names = [VARIABLES.name, STATUS.name, EVALUATION.name, REPORTS.name]
    if options.lockstep:
        names += [lockstep_channel(actor).name for actor in range(options.num_actors)]
    return names


def spec_of(name: str) -> ChannelSpec:
    """How the channel of this name keeps its messages."""
    if name in (VARIABLES.name, STATUS.name, EVALUATION.name):
        return ChannelSpec(name, is_read_once=name == EVALUATION.name)
    return ChannelSpec(name, queue_size=_MOST_WAITING_REPORTS if name == REPORTS.name else 1)


def weights_pause(num_actors: int) -> float:
    """The least time between versions of the weights. All actors together are sent at most 400 a second."""
    return max(SHORTEST_WEIGHTS_PAUSE, num_actors / 400)


class Traffic(NamedTuple):
    """The messages that a channel holds, and how many it has ever been sent and has handed out."""

    held: int
    sent: int
    received: int


class Transport(Protocol):
    """Carries bytes on named channels."""

    def traffic(self) -> dict[str, Traffic]:
        """The counts of every channel that exists, by name."""

    def send(self, channel: str, content: bytes) -> None:
        """Sends one message. It waits while the channel is a full queue."""

    def receive(self, channel: str, count: int) -> list[bytes]:
        """Waits for this many messages, and returns them."""

    def news(self, channels: Collection[str], seconds: float) -> dict[str, bytes]:
        """A message of each of these channels that this method has not yet given, after waiting up to `seconds`."""


class ControlPlane:
    """One thread's access to the channels."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def traffic(self) -> dict[str, Traffic]:
        """The counts of every channel, by name. Look here first, since `receive` waits on an empty channel."""
        return self._transport.traffic()

    def send(self, channel: Channel[Message], message: Message) -> None:
        """Sends a message. It waits while the channel is a full queue."""
        self._transport.send(channel.name, messages.encode(message))

    def receive(self, channel: Channel[Message]) -> Message:
        """Waits for a message, and returns it."""
        return self.receive_many(channel, 1)[0]

    def receive_many(self, channel: Channel[Message], count: int) -> list[Message]:
        """Waits for this many messages, and returns them."""
        return [channel.decode(content) for content in self._transport.receive(channel.name, count)]

    def news(self, channels: Collection[Channel[Any]], seconds: float) -> dict[Channel[Any], Any]:
        """A message of each of these channels that this method has not yet given, after waiting up to `seconds`."""
        found = self._transport.news([channel.name for channel in channels], seconds)
        return {channel: channel.decode(found[channel.name]) for channel in channels if channel.name in found}
