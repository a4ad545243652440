"""Each node's memory over a ten-minute run with a full table and frequent weight fetches."""

import statistics
import subprocess
import sys
import tempfile
import time

import psutil

from acmekit.runs import RunDirectory

SECONDS, TABLE_SIZE = 600, 10_000
NODES = ["replay", "learner", "actor_0", "actor_1", "evaluator"]


def main() -> None:
    with tempfile.TemporaryDirectory() as out:
        flags = f"--launcher processes --num-actors 2 --steps 1e9 --max-replay-size {TABLE_SIZE} --hidden-sizes 256 256"
        command = [sys.executable, "-m", "acmekit", "train", "dqn", "CartPole-v1", "--no-preset", *flags.split()]
        directory, sizes = RunDirectory(out), {name: [] for name in NODES}
        with subprocess.Popen([*command, "--out", out, "--no-progress"], stdout=subprocess.DEVNULL) as run:
            try:
                while not directory.read("status").get("learner_steps") and run.poll() is None:
                    time.sleep(1)
                processes = {name: psutil.Process(directory.read(f"nodes/{name}")["pid"]) for name in NODES}
                for second in range(SECONDS):
                    time.sleep(1)
                    for name, process in processes.items():
                        sizes[name].append(process.memory_info().rss / 2**20)
                    if second == SECONDS // 2:
                        halfway = directory.read("status")
            finally:
                run.terminate()
        print(f"halfway: {halfway['tables']}; at the end: {directory.read('status')['actor_steps']:,} steps")
    print("| Node | MiB halfway | MiB at the end | Growth |\n|---|---|---|---|")
    for name, series in sizes.items():
        middle, end = (statistics.median(series[index - 10 : index]) for index in (SECONDS // 2, SECONDS))
        print(f"| {name} | {middle:,.0f} | {end:,.0f} | {end / middle - 1:.1%} |")


if __name__ == "__main__":
    main()
