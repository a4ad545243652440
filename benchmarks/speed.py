"""Steps per second beside peers, on equal work. Run it with `make bench`, on an idle machine.

Each measurement is a fresh process. Time includes building the agent and compiling, and leaves out imports and
the final evaluation. A ratio is taken within each repeat, in which the libraries run one after another on one seed.
"""

import statistics
import time
from typing import Any

import numpy as np
from harness import make_parser, measure, print_head, print_row, python_for, spread

from acmekit.system.devices import cpu_lacks_bfloat16

PEERS = {
    "dqn": ["sb3", "sbx"],
    "sac": ["sb3", "sbx"],
    "impala": ["rllib"],
    "ppo": ["sb3", "sbx"],
    "ppo-one": ["sb3", "sbx"],
    "pong": ["sb3"],
}


def matrix_multiply_gflops() -> float:
    matrix, started = np.ones((256, 256), np.float32), time.monotonic()
    for _ in range(5_000):
        matrix @ matrix
    return 5_000 * 2 * 256**3 / (time.monotonic() - started) / 1e9


def print_results(work: str, runs: dict[str, list[dict[str, Any]]]) -> None:
    speeds = {library: np.array([run["steps"] / run["seconds"] for run in runs[library]]) for library in runs}
    for library, results in runs.items():
        peers = [] if library in PEERS[work] else PEERS[work]
        print_row(
            work,
            f"{library} {results[0]['version']}",
            spread(speeds[library]),
            ", ".join(f"{spread(speeds[library] / speeds[peer], 2)} × {peer}" for peer in peers),
            f"{statistics.median(each['updates'] for each in results):,.0f}",
            ", ".join(f"{each['return']:,.0f}" for each in results if each["return"] is not None),
        )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--agents", nargs="+", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--unpacked", action="store_true", help="also measure Reverb without --pack-replay")
    parser.add_argument("--mixed", action="store_true", help="measure mixed precision even on a CPU without bfloat16")
    arguments = parser.parse_args()

    print(f"NumPy multiplies 256×256 float32 matrices at {matrix_multiply_gflops():.0f} GFLOP/s.")
    is_mixed = arguments.mixed or not cpu_lacks_bfloat16()
    print("" if is_mixed else "This CPU has no bfloat16, so mixed precision is left out.\n")
    print_head("Work", "Library", "Steps/s, median (range)", "Ratio to each peer, median (range)", "Updates", "Returns")
    for work in arguments.agents:
        ours = ["acmekit", "acmekit-memory"]
        if arguments.unpacked:
            ours.append("acmekit-unpacked")
        if is_mixed:
            ours.append("acmekit-memory-mixed")
        runs: dict[str, list[dict[str, Any]]] = {library: [] for library in [*PEERS[work], *ours]}
        for seed in arguments.seeds:  # Interleaved, so that a slow spell of the machine falls on every library.
            for library, results in runs.items():
                script = "run_acmekit.py" if library in ours else "run_peer.py"
                results.append(measure(python_for(library, arguments), script, library, work, seed))
        print_results(work, runs)


if __name__ == "__main__":
    main()
