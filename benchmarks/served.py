"""The served memory engine beside Reverb: items each second, and whole runs with two actors. It needs ale-py.

Run it on a Python that has Reverb, on an idle machine. A ratio is taken within each repeat.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from frames import pong
from harness import measure, print_head, print_row, python_for, spread

REVERBS = {"acmekit": "Reverb", "acmekit-packed": "packed Reverb"}
OURS = {"small": ["acmekit-memory"], "pong": ["acmekit-memory", "acmekit-memory-compressed"]}
BESIDE = "samples beside the learner"
FRAMES = 4_000


def print_items(kind: str, frames_file: Path, arguments: argparse.Namespace) -> None:
    results = {library: [] for library in [*REVERBS, *OURS[kind]]}
    for _ in range(arguments.repeats):
        for library, repeats in results.items():
            repeats.append(measure(python_for(library, arguments), "run_served.py", library, kind, frames_file))

    def speeds(library: str, work: str) -> np.ndarray:
        return np.array([repeat[work] for repeat in results[library]])

    for work in ("inserts", "samples", BESIDE):
        for library in OURS[kind] if work == BESIDE else results:
            own, peers_work = speeds(library, work), work.split()[0]
            ratios = ["" if library in REVERBS else spread(own / speeds(peer, peers_work), 1) for peer in REVERBS]
            print_row(f"{kind} {work}", REVERBS.get(library, library), spread(own), *ratios)


def print_runs(work: str, arguments: argparse.Namespace) -> None:
    runs = {"acmekit-processes": [], "acmekit-memory-processes": []}
    for seed in range(arguments.repeats):
        for library, results in runs.items():
            results.append(measure(python_for(library, arguments), "run_acmekit.py", library, work, seed))
    speeds = {library: np.array([run["steps"] / run["seconds"] for run in runs[library]]) for library in runs}
    for library, results in runs.items():
        ratio = spread(speeds[library] / speeds["acmekit-processes"], 2) if "memory" in library else ""
        updates, returns = (", ".join(f"{run[name]:,.0f}" for run in results) for name in ("updates", "return"))
        print_row(work, f"{library} {results[0]['version']}", spread(speeds[library]), ratio, updates, returns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory-python", default=sys.executable, help="the Python that runs the memory engine")
    parser.add_argument("--items", nargs="*", choices=list(OURS), default=list(OURS))
    parser.add_argument("--agents", nargs="*", choices=["dqn", "impala"], default=["dqn", "impala"])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print_head("Work", "Server", "Items/s, median (range)", *(f"Over {name}" for name in REVERBS.values()))
    with tempfile.TemporaryDirectory() as folder:
        frames_file = Path(folder, "frames.npy")
        np.save(frames_file, pong(FRAMES))
        for kind in arguments.items:
            print_items(kind, frames_file, arguments)
    print()
    print_head("Work", "Library", "Steps/s, median (range)", "Over Reverb", "Updates", "Returns")
    for work in arguments.agents:
        print_runs(work, arguments)


if __name__ == "__main__":
    main()
