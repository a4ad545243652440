"""Steps per second beside peers, on equal work. Run it with `make bench`, on an idle machine.

Each measurement is a fresh process. Time includes building the agent and compiling, and leaves out imports and
the final evaluation.
"""

import statistics
import time
from typing import Any

import numpy as np
from harness import make_parser, measure, print_head, print_row, python_for, spread

PEERS = {"dqn": ["sb3", "sbx"], "sac": ["sb3", "sbx"], "impala": ["rllib"]}


def matrix_multiply_gflops() -> float:
    matrix, started = np.ones((256, 256), np.float32), time.monotonic()
    for _ in range(5_000):
        matrix @ matrix
    return 5_000 * 2 * 256**3 / (time.monotonic() - started) / 1e9


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--agents", nargs="+", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--packed", action="store_true", help="also measure Reverb with --pack-replay")
    arguments = parser.parse_args()

    print(f"NumPy multiplies 256×256 float32 matrices at {matrix_multiply_gflops():.0f} GFLOP/s.\n")
    print_head("Work", "Library", "Steps/s, median (range)", "Ratio to each peer", "Updates", "Returns")
    for agent in arguments.agents:
        ours = ["acmekit", "acmekit-memory", *["acmekit-packed"] * arguments.packed]
        runs: dict[str, list[dict[str, Any]]] = {library: [] for library in [*PEERS[agent], *ours]}
        for seed in arguments.seeds:  # Interleaved, so that a slow spell of the machine falls on every library.
            for library, results in runs.items():
                script = "run_acmekit.py" if library in ours else "run_peer.py"
                results.append(measure(python_for(library, arguments), script, library, agent, seed))
        speeds = {library: [each["steps"] / each["seconds"] for each in results] for library, results in runs.items()}
        medians = {library: statistics.median(each) for library, each in speeds.items()}
        for library, results in runs.items():
            print_row(
                agent,
                f"{library} {results[0]['version']}",
                spread(speeds[library]),
                ", ".join(
                    f"{medians[library] / medians[peer]:.2f}× {peer}" for peer in PEERS[agent] if peer != library
                ),
                f"{statistics.median(each['updates'] for each in results):,.0f}",
                ", ".join(f"{each['return']:,.0f}" for each in results),
            )


if __name__ == "__main__":
    main()
