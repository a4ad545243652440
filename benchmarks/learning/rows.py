"""The tasks of docs/results.md, and what has been published for each."""

from typing import NamedTuple

from acmekit.cli.layering import Request, make_parser, read_request
from acmekit.cli.sweep_pool import Point
from acmekit.training.environments import probe_spaces


class Row(NamedTuple):
    agent: str
    environment: str
    episodes: int
    published: float | None = None
    published_steps: int | None = None
    source: str = "none"

    @property
    def name(self) -> str:
        return f"{self.agent}-{self.environment.replace('/', '-')}"

    @property
    def arguments(self) -> list[str]:
        return [self.agent, self.environment, "--replay", "memory"]

    def request(self) -> Request:
        return read_request(make_parser("train"), self.arguments)

    def point(self) -> Point:
        request = self.request()
        return Point(request, probe_spaces(request.experiment))


STATELESS = "acmekit/StatelessCartPole-v0"
ROWS = [
    Row("dqn", "CartPole-v1", 20, 500, 50_000, "RL Zoo"),
    Row("dqn", "Acrobot-v1", 100, -76.6, 100_000, "RL Zoo"),
    Row("dqn", "MountainCar-v0", 100, -100.8, 120_000, "RL Zoo"),
    Row("dqn", "bsuite/catch/0", 200, source="the best possible is 1"),
    Row("sac", "Pendulum-v1", 100, -157.0, 20_000, "RL Zoo"),
    Row("sac", "InvertedPendulum-v5", 10, source="the best possible is 1,000"),
    Row("r2d2", STATELESS, 20, 150, 1_000_000, "RLlib's stopping rule"),
    Row("r2d2", "bsuite/memory_len/9", 200, source="the best possible is 1"),
    Row("impala", "CartPole-v1", 20, 450, 2_000_000, "RLlib's stopping rule"),
    Row("impala", STATELESS, 20, 350, 2_000_000, "RLlib's stopping rule"),
    Row("maddpg", "mpe2/simple_speaker_listener_v4", 200, source="−16.6 without communication, −9.3 scripted"),
    Row("maddpg", "mpe2/simple_spread", 200, source="−23.5 without cooperation, −8.3 scripted"),
]
