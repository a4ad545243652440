"""Each node's memory over half an hour with full tables and frequent weight fetches, on the memory engine.

Two runs go side by side: CartPole under `processes`, and Pong with `serve`, `learn` and `act`. It needs ale-py.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time

import psutil
from harness import print_head, print_row

from acmekit.runs import RunDirectory
from acmekit.runs.nodes import NodeFiles

CARTPOLE = "dqn CartPole-v1 --no-preset --launcher processes --num-actors 2 --hidden-sizes 256 256"
PONG = "dqn ALE/Pong-v5 --no-preset --batch-size 8 --samples-per-insert 0.5 --eval-episodes 0"
FLAGS = "--steps 1e9 --max-replay-size 10000 --no-progress"


def start_runs(stack: contextlib.ExitStack) -> tuple[list[RunDirectory], dict[str, int]]:
    """The directories of the runs, once their tables are full, and the process of each node."""

    def start(command: str) -> int:
        arguments = [sys.executable, "-m", "acmekit", *command.split()]
        process = stack.enter_context(subprocess.Popen(arguments, stdout=subprocess.DEVNULL))
        stack.callback(process.terminate)
        return process.pid

    cartpole, pong = (RunDirectory(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(2))
    start(f"train {CARTPOLE} {FLAGS} --out {cartpole}")
    pids = {
        "Pong's server": start(f"serve {pong}"),
        "Pong's learner": start(f"learn {PONG} {FLAGS} --out {pong}"),
        "Pong's actor": start(f"act dqn ALE/Pong-v5 --no-preset --run {pong}"),
    }
    deadline = time.monotonic() + 900
    while min(table_of(run).get("size", 0) for run in (cartpole, pong)) < 10_000:
        if time.monotonic() > deadline:
            sys.exit("the tables did not fill")
        time.sleep(1)
    nodes = NodeFiles(cartpole)
    return [cartpole, pong], pids | {f"CartPole's {name}": nodes.read(name).process.pid for name in nodes.names()}


def table_of(run: RunDirectory) -> dict[str, int]:
    return run.read("status").get("tables", {}).get("priority_table", {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=30)
    minutes = parser.parse_args().minutes
    with contextlib.ExitStack() as stack:
        runs, pids = start_runs(stack)
        sizes = {name: [] for name in pids}
        for _ in range(60 * minutes):
            time.sleep(1)
            for name, pid in pids.items():
                sizes[name].append(psutil.Process(pid).memory_info().rss / 2**20)
        print("At the end:", *map(table_of, runs))
    marks = [1, minutes // 3, 2 * minutes // 3, minutes]
    print_head("Node", *(f"MiB after {mark} min" for mark in marks))
    for name, series in sizes.items():
        print_row(name, *(f"{statistics.median(series[60 * mark - 20 : 60 * mark]):,.0f}" for mark in marks))


if __name__ == "__main__":
    main()
