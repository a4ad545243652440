"""Each feature as users call it, at one size and at ten times that, beside its best peer. Run it with `make bench`.

Times include building, compiling and saving. They leave out imports, except in the rows of commands.
"""

import contextlib
import json
import statistics

from harness import Result, Worker, make_parser, print_head, print_row, ratio, save
from interface_jobs import JOBS, LARGER, Job

_LIMIT_SECONDS = 3_600


def measure(worker: Worker, library: str, job: str, size: int, seed: int) -> Result:
    result = worker.ask([job, size, seed], _LIMIT_SECONDS)
    save(".jsonl", json.dumps({"command": [library, job, size, seed], "result": result}))
    return result


def cells(results: list[Result]) -> list[str]:
    """The median time and memory."""
    seconds, megabytes = (statistics.median(each[name] for each in results) for name in ("seconds", "megabytes"))
    time = f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.0f} ms"
    return [time, f"{megabytes:,.0f}"]


def print_results(job: Job, size: int, ours: list[Result], theirs: list[Result]) -> None:
    is_first = size == job.size
    comparison = ["", "", "", ""]
    if theirs:
        speed_up = ratio([each["seconds"] for each in theirs], [each["seconds"] for each in ours])
        comparison = [job.peer if is_first else "", *cells(theirs), speed_up]
    print_row(
        job.title if is_first else "", f"{size:,} {job.unit}" if is_first else f"{size:,}", *cells(ours), *comparison
    )


def main() -> None:
    arguments = make_parser(__doc__, JOBS).parse_args()
    with contextlib.ExitStack() as stack:
        acmekit = Worker([arguments.memory_python, "run_interfaces.py", "interface_acmekit"], stack)
        peers = Worker([arguments.peers_python, "run_interfaces.py", "interface_peers"], stack)
        acmekit.answer(_LIMIT_SECONDS)
        peers.answer(_LIMIT_SECONDS)
        print_head("Job", "Size", "Time", "MB", "Peer", "Its time", "Its MB", "Speed-up")
        for name in arguments.only:
            job = JOBS[name]
            for size in (job.size, LARGER * job.size):
                ours, theirs = [], []
                for seed in range(arguments.repeats):
                    ours.append(measure(acmekit, "acmekit", name, size, seed))
                    if job.peer:
                        theirs.append(measure(peers, "peers", name, size, seed))
                print_results(job, size, ours, theirs)


if __name__ == "__main__":
    main()
