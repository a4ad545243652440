"""The rows of gpu.py. Plain data, so that the peers' environments can import it."""

from typing import Any, NamedTuple


class Row(NamedTuple):
    """A piece of work, and those who do it."""

    kind: str
    """"host" and "compiled" rows are named after equal work in workloads.py and compiled_workloads.py. A "preset" row
    is named after an agent, and so is an "offline" one, whose steps are updates."""
    period: int
    """The steps of one seed between looks at the clock, which span whole bursts of updates."""
    peers: tuple[str, ...] = ()
    environment: str = ""
    settings: dict[str, Any] = {}  # noqa: RUF012


_SOON = {"min_replay_size": 512}
ROWS = {
    "dqn": Row("host", 512, ("sbx", "sb3")),
    "sac": Row("host", 64, ("sbx", "sb3")),
    "ppo-vector": Row("host", 2_048, ("sbx", "sb3")),
    "pong": Row("host", 64, ("sb3",)),
    "ppo-cartpole-16": Row("compiled", 16_384, ("rejax",)),
    "dqn-cartpole-16": Row("compiled", 2_000, ("rejax",)),
    "pqn-breakout": Row("compiled", 32_768, ("rejax",)),
    "sac-pendulum": Row("compiled", 2_000, ("rejax",)),
    "td3": Row("preset", 128, environment="HalfCheetah-v4", settings=_SOON),
    "crossq": Row("preset", 64, environment="HalfCheetah-v4", settings=_SOON),
    "flashsac": Row("preset", 16, environment="HalfCheetah-v4", settings=_SOON),
    "drq": Row("preset", 16, environment="ALE/Boxing-v5", settings=_SOON),
    "r2d2": Row("preset", 512, environment="acmekit/StatelessCartPole-v0"),
    "impala": Row("preset", 2_048, environment="CartPole-v1"),
    "pqn": Row("preset", 4_096, environment="CartPole-v1"),
    "maddpg": Row("preset", 400, environment="mpe2/simple_spread", settings=_SOON),
    "mappo": Row("preset", 2_000, environment="mpe2/simple_spread"),
    "qmix": Row("preset", 400, environment="mpe2/simple_spread"),
    "bc": Row("offline", 512),
    "cql": Row("offline", 256),
    "iql": Row("offline", 256),
}
