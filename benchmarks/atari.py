"""Frames per second on Pong, over a few minutes for each agent. It reaches no score."""

import argparse
import math
import subprocess
import sys
import tempfile
from pathlib import Path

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
    return f"| {agent} | {FRAMES_PER_STEP * steps / seconds:,.0f} | {summary['learner_steps']:,} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", nargs="+", choices=list(FLAGS), default=list(FLAGS))
    parser.add_argument("--minutes", type=float, default=2.0)
    arguments = parser.parse_args()
    print("| Agent | Frames/s while learning | Updates |\n|---|---|---|")
    for name in arguments.agents:
        print(measure(name, arguments.minutes), flush=True)
