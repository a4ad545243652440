"""What the benchmarks share: a fresh process for each measurement, interleaved repeats, and Markdown tables.

Each measurement is appended to benchmark-results/SCRIPT.jsonl as it ends, and each line of a table to SCRIPT.md.
"""

import argparse
import contextlib
import json
import os
import select
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parents[1] / "benchmark-results"
# Compilation is part of the time, so nobody gets code from an earlier run.
COLD = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}

Result = dict[str, Any]


def make_parser(description: str | None, rows: Collection[str] = ()) -> argparse.ArgumentParser:
    """The shared flags. With `rows`, `--only` chooses among them."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--peers-python", required=True, help="a Python that has the peers installed")
    parser.add_argument("--memory-python", default=sys.executable, help="the Python that runs the memory engine")
    parser.add_argument("--repeats", type=int, default=3, help="each has a seed of its own, from 0")
    if rows:
        parser.add_argument("--only", nargs="+", choices=list(rows), default=list(rows), help="the rows to measure")
    return parser


def python_for(library: str, arguments: argparse.Namespace) -> str:
    """Reverb, and Acme on it, run on this Python."""
    if library.startswith("acmekit-memory"):
        return arguments.memory_python
    return sys.executable if library.startswith("acme") else arguments.peers_python


def measure(python: str, script: str, *arguments: Any, checkout: str | None = None) -> Result:
    """The last line of JSON that a script prints. With `checkout`, it imports the acmekit of that folder."""
    command = [python, str(Path(__file__).with_name(script)), *map(str, arguments)]
    environment = COLD | {"PYTHONPATH": checkout} if checkout else COLD
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
    result = json.loads(next(line for line in reversed(done.stdout.splitlines()) if line.startswith("{")))
    print(*arguments, result, file=sys.stderr, flush=True)
    save(".jsonl", json.dumps({"command": [script, *command[2:]], "result": result}))
    return result


class NoAnswer(SystemExit):
    """A worker failed or was too slow. Unless this is caught, the benchmark ends with the worker's last output."""


class Worker:
    """A script that stays open, and answers each line of JSON with another. Its first line says that it is ready.

    Args:
        command: A Python, a script of this folder, and its arguments.
        stack: Ends the process.
        variables: Are added to its environment.
    """

    def __init__(self, command: Sequence[str], stack: contextlib.ExitStack, variables: Mapping[str, str] = {}) -> None:
        python, script, *arguments = command
        self._name = " ".join([script, *arguments])
        self._log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        command = [python, str(Path(__file__).with_name(script)), *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._process = stack.enter_context(subprocess.Popen(command, **pipes, text=True, env={**COLD, **variables}))
        stack.callback(self._end)

    def answer(self, seconds: float) -> Any:
        """Waits this long for its next line."""
        is_readable, _, _ = select.select([self._process.stdout], [], [], max(0, seconds))
        if is_readable and (line := self._process.stdout.readline()):
            return json.loads(line)
        self._process.kill()
        self._log.seek(0)
        raise NoAnswer(f"{self._name} gave no answer:\n{self._log.read()[-2000:]}")

    def ask(self, request: Any, seconds: float) -> Any:
        with contextlib.suppress(BrokenPipeError):  # It has died, which `answer` reports.
            os.write(self._process.stdin.fileno(), f"{json.dumps(request)}\n".encode())
        return self.answer(seconds)

    def _end(self) -> None:
        """The end of its input tells it to clean up and go."""
        try:
            self._process.communicate(timeout=10)
        except subprocess.TimeoutExpired:
            self._process.kill()


def interleaved(commands: Mapping[str, Sequence[Any]], repeats: int) -> dict[str, list[Result]]:
    """Each contestant's results. They take turns, so that a slow spell of the machine falls on all of them.

    Args:
        commands: The arguments of `measure`, by contestant. The repeat's seed is added as the last one.
        repeats: The number of turns that each has.
    """
    results: dict[str, list[Result]] = {name: [] for name in commands}
    for seed in range(repeats):
        for name, command in commands.items():
            results[name].append(measure(*command, seed))
    return results


def save(suffix: str, line: str) -> None:
    """Appends a line to the running script's file of results."""
    RESULTS.mkdir(exist_ok=True)
    with (RESULTS / Path(sys.argv[0]).name).with_suffix(suffix).open("a") as file:
        print(line, file=file)


def spread(values: Sequence[float], digits: int = 0, unit: str = "") -> str:
    """The median and the range, as in "1.61× (1.58 to 1.70)"."""
    return f"{statistics.median(values):,.{digits}f}{unit} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """The spread of a ratio that is taken within each repeat."""
    return spread([above / below for above, below in zip(numerators, denominators, strict=True)], 2, "×")


def print_line(line: str = "") -> None:
    print(line, flush=True)
    save(".md", line)


def print_row(*cells: Any) -> None:
    print_line(f"| {' | '.join(map(str, cells))} |")


def print_head(*cells: str) -> None:
    print_line()
    print_row(*cells)
    print_line("|---" * len(cells) + "|")
