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
    task: str = ""
    """For a preset, the name of its environment."""
    settings: dict[str, Any] = {}  # noqa: RUF012


_SOON = {"min_replay_size": 512}
ROWS = {
    "dqn": Row("host", 512, ("sbx", "sb3"), task="CartPole"),
    "sac": Row("host", 64, ("sbx", "sb3"), task="Pendulum"),
    "ppo-vector": Row("host", 2_048, ("sbx", "sb3"), task="CartPole"),
    "pong": Row("host", 64, ("sb3",), task="Pong, with DQN"),
    "ppo-cartpole-16": Row("compiled", 16_384, ("rejax",), task="CartPole, 16 seeds"),
    "dqn-cartpole-16": Row("compiled", 2_000, ("rejax",), task="CartPole, 16 seeds"),
    "pqn-breakout": Row("compiled", 32_768, ("rejax",), task="MinAtar Breakout"),
    "sac-pendulum": Row("compiled", 2_000, ("rejax",), task="Pendulum"),
    "td3": Row("preset", 128, task="HalfCheetah-v4", settings=_SOON),
    "crossq": Row("preset", 64, task="HalfCheetah-v4", settings=_SOON),
    "flashsac": Row("preset", 16, task="HalfCheetah-v4", settings=_SOON),
    "drq": Row("preset", 16, task="ALE/Boxing-v5", settings=_SOON),
    "r2d2": Row("preset", 512, task="acmekit/StatelessCartPole-v0"),
    "impala": Row("preset", 2_048, task="CartPole-v1"),
    "pqn": Row("preset", 4_096, task="CartPole-v1"),
    "maddpg": Row("preset", 400, task="mpe2/simple_spread", settings=_SOON),
    "mappo": Row("preset", 2_000, task="mpe2/simple_spread"),
    "qmix": Row("preset", 400, task="mpe2/simple_spread"),
    "bc": Row("offline", 512, task="Random numbers"),
    "cql": Row("offline", 256, task="Random numbers"),
    "iql": Row("offline", 256, task="Random numbers"),
}
