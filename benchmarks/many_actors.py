"""Up to 256 simulated actors on the served memory engine, beside a real DQN learner.

A simulated actor is a real actor node whose rollout has no environment and no policy: it sleeps, and writes a
transition for each step. So it inserts, reports and takes weights as a real one does. Each is a pair of threads, in one
of a few processes.
"""

import argparse
import contextlib
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import types
from typing import Any

import numpy as np
import psutil
from acme.types import Transition
from harness import print_head, print_row

from acmekit.launch.control.addresses import AddressResolver
from acmekit.launch.control.connection import while_connected
from acmekit.launch.nodes import actor
from acmekit.runs import RunDirectory
from acmekit.runs.metrics import read_rows
from acmekit.runs.record import RunRecord
from acmekit.system.stopping import Stop

SETTLE_SECONDS, SECONDS, PROCESSES = 10, 20, 4
FLAGS = "--no-preset --replay memory --steps 1e9 --hidden-sizes 256 256 --samples-per-insert 1 --eval-episodes 0"


class SimulatedRollout:
    """Stands in for `RolloutWorker`. `agent` gives its pace."""

    held_items = 0

    def __init__(self, context: Any, agent: Any, client: Any, variables: Any, *_: Any) -> None:
        self.environments = types.SimpleNamespace(normalisers=types.SimpleNamespace(statistics=list))
        self._client, self._variables, self._seconds = client, variables, agent.step_seconds
        seen, one = np.zeros((agent.num_envs, 4), np.float32), np.ones(agent.num_envs, np.float32)
        self._items = Transition(seen, one.astype(np.int32), one, 0 * one, seen, {})
        self._due_at = time.monotonic() + np.random.uniform(0, self._seconds)

    def step(self) -> tuple[int, dict[int, dict[str, float]]]:
        time.sleep(max(0.0, self._due_at - time.monotonic()))
        self._due_at = max(time.monotonic(), self._due_at + self._seconds)
        self.fetch_weights()
        self._client.add_batch("priority_table", self._items)
        return len(self._items.reward), {}

    def fetch_weights(self) -> None:
        self._variables.get_variables(["policy"])

    def is_writing(self, timeout: float) -> bool:
        return False

    def write_held(self) -> None:
        pass

    close = write_held


def simulate(out: str, indices: range, step_seconds: float, num_envs: int) -> None:
    actor.RolloutWorker = SimulatedRollout
    actor.BoundBuilder = lambda *_: types.SimpleNamespace(on_policy=False, step_seconds=step_seconds, num_envs=num_envs)
    directory = RunDirectory(out)
    options = RunRecord.read(directory).options
    context = types.SimpleNamespace(options=options, experiment=None, spaces=None)

    def act(index: int) -> None:
        resolver = AddressResolver.of(options, directory)
        while_connected(resolver, Stop(), lambda connection: actor.act(context, connection, index))

    for index in indices:
        threading.Thread(target=act, args=(index,)).start()
    threading.Event().wait()


def cpu_seconds(*pids: int) -> float:
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)


def measure(num_actors: int, step_seconds: float, num_envs: int) -> None:
    with tempfile.TemporaryDirectory() as out, contextlib.ExitStack() as stack:

        def start(*arguments: str) -> int:
            command = [sys.executable, "-m", "acmekit", *arguments]
            process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            stack.callback(process.kill)
            return process.pid

        directory = RunDirectory(out)
        pids = {"server": [start("serve", out)], "actors": []}
        flags = [*FLAGS.split(), "--num-actors", str(num_actors), "--out", out]
        pids["learner"] = [start("learn", "dqn", "CartPole-v1", *flags)]
        while not directory.read("status"):
            time.sleep(0.2)
        for first in range(PROCESSES):
            arguments = (out, range(first, num_actors, PROCESSES), step_seconds, num_envs)
            process = multiprocessing.get_context("spawn").Process(target=simulate, args=arguments)
            process.start()
            stack.callback(process.kill)
            pids["actors"].append(process.pid)
        while len(directory.read("status")["actors"]) < num_actors or not directory.read("status")["learner_steps"]:
            time.sleep(0.5)
        time.sleep(SETTLE_SECONDS)

        before, spent = directory.read("status"), {name: cpu_seconds(*each) for name, each in pids.items()}
        time.sleep(SECONDS)
        cores = {name: (cpu_seconds(*each) - spent[name]) / SECONDS for name, each in pids.items()}
        after = directory.read("status")
        rows = read_rows(directory.path / "metrics" / "actors.csv")
        recent = [row for row in rows if int(row["actor_steps"]) > before["actor_steps"]]
    seconds = after["time"] - before["time"]
    inserts = after["tables"]["priority_table"]["inserts"] - before["tables"]["priority_table"]["inserts"]
    updates_per_second = (after["learner_steps"] - before["learner_steps"]) / seconds
    print_row(
        num_actors,
        f"{num_envs} every {1000 * step_seconds:g} ms",
        len({row["actor"] for row in recent}),
        f"{inserts / seconds:,.0f}",
        f"{inserts / seconds / (num_actors * num_envs / step_seconds):.0%}",
        f"{statistics.median(int(row['policy_lag']) for row in recent) / updates_per_second:.2f}",
        *(f"{cores[name]:.2f}" for name in ("server", "learner", "actors")),
    )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    head = ["Actors", "Items from each", "Heard from", "Inserts/s", "Of those offered", "Age of weights, s"]
    print_head(*head, "Cores: server", "learner", "actors")
    for work in [(16, 0.5, 16), (64, 0.5, 16), (256, 0.5, 16), (256, 0.1, 16)]:
        measure(*work)


if __name__ == "__main__":
    main()
