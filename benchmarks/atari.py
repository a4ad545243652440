"""Frames per second and replay bytes per frame on Pong, over a few minutes for each agent. It reaches no score."""

import argparse
import math
import multiprocessing
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import psutil

from acmekit import replay
from acmekit.actors import EnvironmentLoop
from acmekit.cli.layering import make_parser, read_request
from acmekit.envs import make_batch
from acmekit.runs import RunDirectory
from acmekit.runs.metrics import read_rows

GAME, FRAMES_PER_STEP = "ALE/Pong-v5", 4
# The presets, with learning starting early enough to be measured.
FLAGS = {"dqn": "--min-replay-size 500", "r2d2": "--min-replay-size 16", "impala": ""}


def measure(agent: str, minutes: float) -> str:
    with tempfile.TemporaryDirectory() as out:
        flags = [*FLAGS[agent].split(), "--max-hours", str(minutes / 60), "--eval-episodes", "0", "--out", out]
        command = [sys.executable, "-m", "acmekit", "train", agent, GAME, *flags, "--no-progress"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        summary, rows = RunDirectory(out).read("summary"), read_rows(Path(out, "metrics", "learner.csv"))
    if len(rows) < 2 or not all(math.isfinite(float(row["loss"])) for row in rows):
        sys.exit(f"{agent} made too few updates, or a loss was not finite")
    steps, seconds = (float(rows[-1][name]) - float(rows[0][name]) for name in ("actor_steps", "seconds"))
    with multiprocessing.get_context("spawn").Pool(1) as fresh:  # Freed memory would hide the growth.
        size = fresh.apply(bytes_per_step, [agent]) / FRAMES_PER_STEP
    return f"| {agent} | {FRAMES_PER_STEP * steps / seconds:,.0f} | {summary['learner_steps']:,} | {size:,.0f} |"


def bytes_per_step(agent: str, steps: int = 8_000) -> float:
    """This process's growth while a table that keeps everything takes an untrained policy's steps."""
    experiment = read_request(make_parser("train"), [agent, GAME]).experiment
    builder, environments = experiment.builder, make_batch(experiment.environment_factory, range(4))
    spec, key = environments.spaces.environment_spec(), jax.random.PRNGKey(0)
    networks = builder.make_networks(spec)
    signature = builder.make_replay_tables(spec)[0].info.signature
    with replay.Server([replay.Table.queue("priority_table", 10**6, signature=signature)]) as server:
        client, learner = server.client(), builder.make_learner(key, networks, None, None, spec)
        actor = builder.make_actor(key, builder.make_policy(networks, spec), spec, learner, builder.make_adder(client))
        loop, sizes = EnvironmentLoop(environments, actor), []
        for count in (steps // 4, steps):  # The first part fills the adder's and the allocator's buffers.
            for _ in range(count // environments.size):
                loop.step()
            client.flush()
            sizes.append(psutil.Process().memory_info().rss)
    return (sizes[1] - sizes[0]) / steps


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", nargs="+", choices=list(FLAGS), default=list(FLAGS))
    parser.add_argument("--minutes", type=float, default=2.0)
    arguments = parser.parse_args()
    print("| Agent | Frames/s while learning | Updates | Replay bytes per frame |\n|---|---|---|---|")
    for name in arguments.agents:
        print(measure(name, arguments.minutes), flush=True)
