"""Steady steps per second of each kind of agent on a GPU, beside the same run on the CPU and the peers on that GPU.

All contestants start and compile at once, which takes about 1 GB of memory for each. They then train in short turns,
one at a time, while the others wait. The Pythons need the CUDA builds of JAX and PyTorch.
"""

import contextlib
import json
import sys
import tempfile
import time

from gpu_rows import ROWS
from harness import NoAnswer, Worker, make_parser, print_head, print_row, ratio, save, spread

LABELS = {"sbx": "SBX", "sb3": "SB3", "rejax": "Rejax"}
SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
ON_CPU = {"JAX_PLATFORMS": "cpu"}
_TURN_LIMIT_SECONDS = 60


class Contestant:
    """One row on one library. If it fails, that is reported and the others go on."""

    def __init__(self, python: str, library: str, row: str, variables: dict[str, str], stack: contextlib.ExitStack):
        self.speeds: list[float] = []
        self._name = f"{library} on {row}{' on the CPU' if variables else ''}"
        self._has_failed = False
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        self._worker = Worker([python, "run_gpu.py", library, row, folder], stack, SHARING | variables)

    def wait_until_ready(self, seconds: float) -> None:
        try:
            self._worker.answer(seconds)
        except NoAnswer as error:
            self._drop_out(error)

    def take_turn(self, seconds: float) -> None:
        if self._has_failed:
            return
        try:
            self.speeds.append(self._worker.ask(seconds, seconds + _TURN_LIMIT_SECONDS))
            save(".jsonl", json.dumps({"command": self._name, "result": self.speeds[-1]}))
        except NoAnswer as error:
            self._drop_out(error)

    def _drop_out(self, error: NoAnswer) -> None:
        self._has_failed, self.speeds = True, []
        print(f"{self._name}: {error}", file=sys.stderr)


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
                contestant.wait_until_ready(deadline - time.monotonic())

        print_head("Row", "Task", "Steps/s on the GPU", "Over the CPU", "Over peers on the GPU")
        for row, contestants in rows.items():
            for _ in range(arguments.repeats):
                for contestant in contestants.values():
                    contestant.take_turn(arguments.seconds)
            print_results(row, contestants)


if __name__ == "__main__":
    main()
