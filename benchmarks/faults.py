"""Kills runs with SIGKILL at random moments, resumes them, and checks what is left."""

import argparse
import concurrent.futures
import contextlib
import csv
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import psutil
from harness import print_head, print_row

from acmekit.runs import RunDirectory

TASKS = {"dqn": "Match", "sac": "Reach", "r2d2": "Recall", "impala": "Recall", "maddpg": "Relay"}
# Agent, launcher and engine. Each is killed five times.
CAMPAIGN = [
    ("dqn", "single", "reverb"),
    ("sac", "single", "memory"),
    ("r2d2", "single", "memory"),
    ("impala", "single", "reverb"),
    ("maddpg", "single", "memory"),
    ("dqn", "single", "memory"),
    ("sac", "processes", "reverb"),
    ("maddpg", "processes", "reverb"),
    ("impala", "ray", "reverb"),
    ("r2d2", "launchpad", "reverb"),
]
SERVED_CAMPAIGN = [(agent, launcher, "memory") for launcher in ("processes", "ray") for agent in TASKS]
KILLS = 5


def require(condition: object, fault: str) -> None:
    if not condition:
        raise SystemExit(f"FAILED: {fault}")


def wait_for(condition: Callable[[], object], what: str, pause: float = 0.02) -> None:
    deadline = time.monotonic() + 240
    while not condition():
        require(time.monotonic() < deadline, f"gave up waiting for {what}")
        time.sleep(pause)


def saved_steps(directory: RunDirectory) -> int:
    """Those of the newest checkpoint, which must be whole."""
    checkpoint = directory.checkpoints.latest()
    require(not checkpoint or int(checkpoint.path.name) == directory.checkpoints.count(), "a damaged checkpoint")
    return checkpoint.progress["actor_steps"] if checkpoint else 0


def kill_once(command: list[str], directory: RunDirectory, number: int, chance: random.Random) -> bool:
    """Every second kill aims at a checkpoint, and one in five hits only the launcher. True if a checkpoint was cut."""
    before, partial = directory.checkpoints.count(), directory.checkpoints.folder / ".partial"
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: directory.checkpoints.count() > before + 1 or process.poll() is not None, "two checkpoints")
        require(process.poll() is None, f"the run ended by itself: {directory.read('summary')}")
        time.sleep(chance.uniform(0, 1.5))
        family = psutil.Process(process.pid).children(recursive=True)
        if number % 2:
            wait_for(partial.exists, "a checkpoint to begin", pause=0.0002)
        for each in [process, *(family if number != 2 else ())]:
            with contextlib.suppress(psutil.Error):
                each.kill()
    wait_for(lambda: not any(map(is_alive, family)), "the nodes to leave")
    return partial.exists()


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def check_metrics(directory: RunDirectory) -> int:
    total = 0
    for path in directory.path.glob("metrics/*.csv"):
        with open(path, newline="") as file:
            head, *rows = csv.reader(file)
        require(all(len(row) == len(head) for row in rows), f"a torn row in {path.name}")
        counts = [(int(row[0]), int(row[1])) for row in rows]
        require(counts == sorted(counts), f"{path.name} repeats steps")
        # Episodes may end together with equal returns, and actors report together.
        require(
            path.stem not in ("learner", "evaluator") or len(set(counts)) == len(counts), f"{path.name} repeats a row"
        )
        total += len(rows)
    return total


def campaign(agent: str, launcher: str, engine: str, python: str) -> list[object]:
    chance, cut, steps = random.Random(agent + launcher + engine), 0, 0
    with tempfile.TemporaryDirectory() as out:
        directory = RunDirectory(out)
        flags = f"--launcher {launcher} --replay {engine} --hidden-sizes 32 --batch-size 16 --checkpoint-minutes 0.004"
        flags += f" --eval-every {0 if launcher in ('ray', 'launchpad') else 100} --eval-episodes 2 --resume"
        flags += " --num-actors 2" * (launcher != "single" and engine == "memory")
        flags += " --min-replay-size 50" * (agent != "impala")
        flags += " --pack-replay" * (engine == "reverb" and agent not in ("dqn", "r2d2"))
        flags += " --save-replay" * (agent in ("dqn", "r2d2"))
        command = [
            python,
            "-m",
            "acmekit",
            "train",
            agent,
            f"acmekit.testing:{TASKS[agent]}",
            *flags.split(),
            "--out",
            out,
        ]
        starts = []
        for number in range(KILLS):
            cut += kill_once([*command, "--steps", "1e9"], directory, number, chance)
            require(saved_steps(directory) >= steps, "the run went backwards")
            starts.append(steps := saved_steps(directory))
        done = subprocess.run([*command, "--steps", str(steps + 500)], capture_output=True, text=True, timeout=300)
        require(not done.returncode, done.stderr)
        log = directory.log("run").read_text()
        resumed = [int(line.split()[3].replace(",", "")) for line in log.splitlines() if line.startswith("resuming")]
        require(resumed == starts and "damaged" not in log, f"saved at {starts}, but:\n{log}")
        return [agent, launcher, engine, KILLS, cut, len(resumed), f"{check_metrics(directory):,}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("--launchpad-python", help="a Python 3.10 with acmekit")
    choice.add_argument("--served", action="store_true", help="kill runs on the served memory engine instead")
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    print_head("Agent", "Launcher", "Engine", "Kills", "Inside a checkpoint", "Resumed", "Metrics rows checked")
    with concurrent.futures.ThreadPoolExecutor(arguments.jobs) as pool:
        runs = SERVED_CAMPAIGN if arguments.served else CAMPAIGN
        pythons = [arguments.launchpad_python if each[1] == "launchpad" else sys.executable for each in runs]
        for row in pool.map(campaign, *zip(*runs, strict=True), pythons):
            print_row(*row)


if __name__ == "__main__":
    main()
