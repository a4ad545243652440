"""Steps per second beside peers, on equal work. Run it with `make bench`, on an idle machine.

Each measurement is a fresh process. Time includes building the agent and compiling, and leaves out imports and
the final evaluation.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

PEERS = {"dqn": ["sb3", "sbx"], "sac": ["sb3", "sbx"], "impala": ["rllib"]}


def measure(library: str, agent: str, seed: int, peers_python: str) -> dict[str, Any]:
    here = Path(__file__).parent
    is_ours = library.startswith("acmekit")
    command = [sys.executable, here / "run_acmekit.py"] if is_ours else [peers_python, here / "run_peer.py"]
    done = subprocess.run([*map(str, command), library, agent, str(seed)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{library} failed on {agent}:\n{done.stderr[-2000:]}")
    result = json.loads(next(line for line in reversed(done.stdout.splitlines()) if line.startswith("{")))
    print(f"{agent} {library} seed {seed}: {result}", file=sys.stderr)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers-python", required=True, help="a Python that has the peers installed")
    parser.add_argument("--agents", nargs="+", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()

    print(
        "| Work | Library | Steps/s, median (range) | Ratio to the first peer | Updates | Returns |",
        "|---" * 6 + "|",
        sep="\n",
    )
    for agent in arguments.agents:
        runs: dict[str, list[dict[str, Any]]] = {
            library: [] for library in ["acmekit", "acmekit-packed", *PEERS[agent]]
        }
        for seed in arguments.seeds:  # Interleaved, so that a slow spell of the machine falls on every library.
            for library, results in runs.items():
                results.append(measure(library, agent, seed, arguments.peers_python))
        speeds = {library: [each["steps"] / each["seconds"] for each in results] for library, results in runs.items()}
        for library, results in runs.items():
            median = statistics.median(speeds[library])
            cells = [
                agent,
                f"{library} {results[0]['version']}",
                f"{median:,.0f} ({min(speeds[library]):,.0f} to {max(speeds[library]):,.0f})",
                f"{median / statistics.median(speeds[PEERS[agent][0]]):.2f}×",
                f"{statistics.median(each['updates'] for each in results):,.0f}",
                ", ".join(f"{each['return']:,.0f}" for each in results),
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
