"""Steady steps per second of each kind of agent on a GPU, beside the same run on the CPU and the peers on that GPU.

All contestants start and compile at once, which takes about 1 GB of memory for each. They then train in short turns,
one at a time, while the others wait. The Pythons need the CUDA builds of JAX and PyTorch.
"""

import contextlib
import json
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpu_rows import ROWS
from harness import COLD, make_parser, print_head, print_row, ratio, save, spread

LABELS = {"sbx": "SBX", "sb3": "SB3", "rejax": "Rejax"}
SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
ON_CPU = {"JAX_PLATFORMS": "cpu"}
_TURN_LIMIT_SECONDS = 60


class Contestant:
    """A process that trains one row on one library. If it fails, that is reported and the others go on."""

    def __init__(self, python: str, library: str, row: str, variables: dict[str, str], stack: contextlib.ExitStack):
        self.speeds: list[float] = []
        self._name = f"{library} on {row}{' on the CPU' if variables else ''}"
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        self._log = Path(folder, "log")
        command = [python, str(Path(__file__).with_name("run_gpu.py")), library, row, folder]
        pipes = {
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "stderr": stack.enter_context(self._log.open("w")),
        }
        self._process = stack.enter_context(subprocess.Popen(command, **pipes, env=COLD | SHARING | variables))
        stack.callback(self._process.kill)

    def answer(self, seconds: float) -> float | None:
        """Waits for its next speed. The first only says that it is ready."""
        is_readable, _, _ = select.select([self._process.stdout], [], [], max(0, seconds))
        if is_readable and (line := self._process.stdout.readline()):
            return json.loads(line)
        self._process.kill()
        self._process.wait()
        self.speeds = []
        print(f"{self._name} gave no answer:\n{self._log.read_text()[-1000:]}", file=sys.stderr)
        return None

    def take_turn(self, seconds: float) -> None:
        if self._process.poll() is None:
            self._process.stdin.write(f"{seconds}\n".encode())
            self._process.stdin.flush()
            if speed := self.answer(seconds + _TURN_LIMIT_SECONDS):
                self.speeds.append(speed)
                save(".jsonl", json.dumps({"command": self._name, "result": speed}))


def print_results(row: str, contestants: dict[str, Contestant]) -> None:
    speeds = {name: each.speeds for name, each in contestants.items() if each.speeds}
    if ours := speeds.pop("gpu", None):
        over_cpu = ratio(ours, speeds.pop("cpu")) if "cpu" in speeds else ""
        over_peers = ", ".join(f"{ratio(ours, theirs)} {LABELS[peer]}" for peer, theirs in speeds.items())
        print_row(f"`{row}`", ROWS[row].task, spread(ours), over_cpu, over_peers)


def main() -> None:
    parser = make_parser(__doc__, ROWS)
    parser.add_argument("--rejax-python", required=True, help="a Python that has what rejax.txt lists")
    parser.add_argument("--seconds", type=float, default=0.7, help="the least length of a turn")
    parser.add_argument("--limit", type=float, default=600.0, help="the seconds within which all must have compiled")
    arguments = parser.parse_args()

    with contextlib.ExitStack() as stack:
        rows: dict[str, dict[str, Contestant]] = {}
        for row in arguments.only:
            rows[row] = {
                "gpu": Contestant(arguments.memory_python, "acmekit", row, {}, stack),
                "cpu": Contestant(arguments.memory_python, "acmekit", row, ON_CPU, stack),
            }
            for peer in ROWS[row].peers:
                python = arguments.rejax_python if peer == "rejax" else arguments.peers_python
                rows[row][peer] = Contestant(python, peer, row, {}, stack)
        deadline = time.monotonic() + arguments.limit
        for contestants in rows.values():
            for contestant in contestants.values():
                contestant.answer(deadline - time.monotonic())

        print_head("Row", "Task", "Steps/s on the GPU", "Over the CPU", "Over peers on the GPU")
        for row, contestants in rows.items():
            for _ in range(arguments.repeats):
                for contestant in contestants.values():
                    contestant.take_turn(arguments.seconds)
            print_results(row, contestants)


if __name__ == "__main__":
    main()
