"""The memory that each step adds to replay under the Atari presets, on Pong and on noise, beside the estimate."""

import argparse
import ctypes
import gc
import itertools
import multiprocessing

import gymnasium
import jax
import numpy as np
import psutil
from harness import print_head, print_row, spread

from acmekit import replay
from acmekit.actors import EnvironmentLoop
from acmekit.cli.request import make_parser, read_request
from acmekit.envs import make_batch
from acmekit.replay.engine import open_engine
from acmekit.replay.sizing import item_estimate
from acmekit.replay.tables import packed_tables
from acmekit.training.replay_tables import storage_of

GAME, EPISODE_STEPS = "ALE/Pong-v5", 1_000


class Noise(gymnasium.Env):
    """Screens that neither repeat nor compress."""

    observation_space = gymnasium.spaces.Box(0, 255, (84, 84), np.uint8)
    action_space = gymnasium.spaces.Discrete(6)

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple:
        super().reset(seed=seed)
        return self._screen(), {}

    def step(self, action: int) -> tuple:
        return self._screen(), 0.0, False, False, {}

    def _screen(self) -> np.ndarray:
        return self.np_random.integers(256, size=(84, 84), dtype=np.uint8)


def stacked_noise() -> gymnasium.Env:
    return gymnasium.wrappers.FrameStackObservation(gymnasium.wrappers.TimeLimit(Noise(), EPISODE_STEPS), 4)


def bytes_in_use() -> int:
    """The resident memory, once glibc has given back what is free, which later items could otherwise fill unseen."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


def bytes_per_step(agent: str, screens: str, engine: str, steps: int) -> tuple[float, float]:
    """This process's growth while a table that keeps everything takes an untrained policy's steps, and its estimate."""
    request = read_request(make_parser("train"), [agent, GAME, "--replay", engine])
    builder, options = request.experiment.builder, request.resolved.options
    environments = make_batch(stacked_noise if screens == "noise" else request.experiment.environment_factory, range(4))
    spec, key = environments.spaces.environment_spec(), jax.random.PRNGKey(0)
    networks, storage = builder.make_networks(spec), storage_of(builder, options)
    declared = builder.make_replay_tables(spec)[0]
    table = replay.recipes.prioritized(declared.name, 2 * steps, declared.info.signature)
    served = packed_tables([table]) if storage.is_packed else [table]
    with open_engine(engine, served, quiet=True, compress=options.compress_replay) as client:
        learner = builder.make_learner(key, networks, None, None, spec)
        actor = builder.make_actor(key, builder.make_policy(networks, spec), spec, learner, builder.make_adder(client))
        loop, marks = EnvironmentLoop(environments, actor), []
        for count in (steps // 4, steps):  # The first part fills the adder's and the allocator's buffers.
            for _ in range(count // environments.size):
                loop.step()
            client.flush()
            marks.append(np.array([bytes_in_use(), client.written[table.name]]))
    growth, items = marks[1] - marks[0]
    return growth / steps, item_estimate(replay.describe(table).signature, storage).likely * items / steps


def in_fresh_process(*arguments: object) -> tuple[float, float]:
    """`bytes_per_step`, where no freed memory can hide the growth."""
    with multiprocessing.get_context("spawn").Pool(1) as fresh:
        return fresh.apply(bytes_per_step, arguments)


def main() -> None:
    engines = ["memory", "reverb"] if replay.has_reverb() else ["memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", nargs="+", choices=["dqn", "r2d2"], default=["dqn"])
    parser.add_argument("--screens", nargs="+", choices=["noise", "pong"], default=["noise", "pong"])
    parser.add_argument("--engines", nargs="+", choices=engines, default=engines)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print_head("Agent", "Screens", "Engine", "Bytes for each step, median (range)", "Estimate, before compression")
    for agent, screens in itertools.product(arguments.agents, arguments.screens):
        results = {engine: [] for engine in arguments.engines}
        for _, engine in itertools.product(range(arguments.repeats), arguments.engines):
            results[engine].append(in_fresh_process(agent, screens, engine, arguments.steps))
        for engine, repeats in results.items():
            measured, estimates = zip(*repeats, strict=True)
            print_row(agent, screens, engine, spread(measured), f"{estimates[0]:,.0f}")


if __name__ == "__main__":
    main()
