"""Seconds from launch, imports included, to a return of 6,000 on HalfCheetah-v4. Run it on an idle machine.

Each library enters several agents, and the ratio is between the two that have the shortest median time. Each run is
evaluated on two episodes every 5,000 steps, and nobody has compiled code from an earlier run.
"""

import argparse
import math
import statistics
import tempfile
from pathlib import Path

from harness import make_parser, print_head, print_line, print_row
from time_to_solve import seconds_to_reach
from workloads import RACE, SBX_RACERS

RACERS = {
    "acmekit-crossq": "crossq",
    "acmekit-crossq-mixed": "crossq --mixed-precision",
    "acmekit-flashsac": "flashsac --no-preset --steps 100000 --num-envs 4",
}


def seconds_of(racer: str, seed: int, arguments: argparse.Namespace) -> float:
    with tempfile.TemporaryDirectory() as out:
        command = [arguments.peers_python, str(Path(__file__).with_name("run_peer.py")), racer, "race", str(seed)]
        if racer in RACERS:
            agent, *flags = RACERS[racer].split()
            flags += ["--stop-at-return", RACE["return"], "--eval-every", RACE["period"]]
            flags += ["--eval-episodes", RACE["episodes"], "--seed", seed, "--out", out]
            command = [arguments.memory_python, "-m", "acmekit", "train", agent, RACE["environment"], *map(str, flags)]
        return seconds_to_reach(RACE["return"], command, out, arguments.limit)


def main() -> None:
    parser = make_parser(__doc__, rows=[*RACERS, *SBX_RACERS])
    parser.add_argument("--limit", type=float, default=600.0, help="seconds after which a run is given up")
    arguments = parser.parse_args()

    def shown(seconds: float) -> str:
        return f"{seconds:.0f}" if seconds < math.inf else "not reached"

    runs: dict[str, list[float]] = {racer: [] for racer in arguments.only}
    for seed in range(arguments.repeats):
        for racer, times in runs.items():
            times.append(seconds_of(racer, seed, arguments))
    medians = {racer: statistics.median(times) for racer, times in runs.items()}
    print_head("Agent", "Median seconds", "Seeds from 0")
    for racer, times in runs.items():
        print_row(racer, shown(medians[racer]), "; ".join(map(shown, times)))
    ours, theirs = (min(medians.get(racer, math.inf) for racer in racers) for racers in (RACERS, SBX_RACERS))
    if max(ours, theirs) < math.inf:
        print_line(f"\nacmekit's best takes {ours / theirs:.2f} of the time of SBX's best.")
    elif ours < math.inf and medians.keys() & SBX_RACERS:
        print_line(f"\nacmekit's best takes under {ours / arguments.limit:.2f} of the time of SBX's best.")


if __name__ == "__main__":
    main()
