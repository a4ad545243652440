"""What the benchmarks share: a fresh process for each measurement, and Markdown tables."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# Compilation is part of the time, so nobody gets code from an earlier run.
COLD = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--peers-python", required=True, help="a Python that has the peers installed")
    parser.add_argument("--memory-python", default=sys.executable, help="the Python that runs the memory engine")
    return parser


def python_for(library: str, arguments: argparse.Namespace) -> str:
    """Reverb, and Acme on it, run on this Python."""
    if library.startswith("acmekit-memory"):
        return arguments.memory_python
    return sys.executable if library.startswith("acme") else arguments.peers_python


def measure(python: str, script: str, *arguments: Any) -> dict[str, Any]:
    """The last line of JSON that a script prints."""
    command = [python, str(Path(__file__).with_name(script)), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=COLD)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
    result = json.loads(next(line for line in reversed(done.stdout.splitlines()) if line.startswith("{")))
    print(*arguments, result, file=sys.stderr, flush=True)
    return result


def spread(values: Sequence[float], digits: int = 0) -> str:
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def print_row(*cells: Any) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_head(*cells: str) -> None:
    print_row(*cells)
    print("|---" * len(cells) + "|")
