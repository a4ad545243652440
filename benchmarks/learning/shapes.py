"""The scores of docs/hindsight.md and docs/offline.md, as Markdown rows. Repeat the command to resume."""

import argparse
import contextlib
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from results import evaluation

from acmekit import cli
from acmekit.cli import sweep_pool

SEEDS = range(3)
EPISODES = 100
# For each task: who makes its expert, and the expert and the random episodes of each data set.
TASKS = {
    "CartPole-v1": ("ppo", {"expert": (20, 0), "mixed": (5, 500)}),
    "Pendulum-v1": ("sac", {"expert": (50, 0), "mixed": (50, 50)}),
    "Hopper-v4": ("crossq", {"expert": (25, 0), "mixed": (10, 1_000)}),
}
OFFLINE_AGENTS = ("bc", "cql", "iql")


def train(commands: Mapping[Path, Sequence[str]], jobs: int) -> None:
    on_memory = {out: [*arguments, "--replay", "memory"] for out, arguments in commands.items()}
    with contextlib.closing(sweep_pool.train_all(on_memory, jobs)) as ending:
        for out, status in ending:
            if status:
                sys.exit(f"{out} failed; see {sweep_pool.log_of(out)}")


def record(expert: Path, data: Path, episodes: int, random_episodes: int = 0) -> None:
    """Writes the data set, unless it is already there."""
    counts = ["--episodes", str(episodes), "--random-episodes", str(random_episodes)]
    with contextlib.redirect_stdout(sys.stderr):
        if not data.exists() and cli.main(["record", str(expert), *counts, "--out", str(data)]):
            sys.exit(f"{expert} cannot be recorded")


def scores(folder: Path, arguments: Sequence[str], jobs: int, metric: str = "return_mean") -> list[float]:
    commands = {folder / f"seed{seed}": [*arguments, "--seed", str(seed)] for seed in SEEDS}
    train(commands, jobs)
    return [evaluation(out, EPISODES)[metric] for out in commands]


def hindsight(out: Path, jobs: int) -> None:
    for strategy in ("future", "final", "episode", "none"):
        flags = [] if strategy == "none" else ["--hindsight", "--hindsight-strategy", strategy]
        arguments = ["dqn", "acmekit.testing:BitFlip", "--steps", "100000", *flags]
        shares = scores(out / strategy, arguments, jobs, "is_success")
        print(f"| {strategy} | {'; '.join(f'{share:.0%}' for share in shares)} |", flush=True)


def offline(out: Path, jobs: int, tasks: Sequence[str], agents: Sequence[str]) -> None:
    train({out / task / "expert": [TASKS[task][0], task] for task in tasks}, jobs)
    for task in tasks:
        _, data_sets = TASKS[task]
        expert = out / task / "expert"
        for name, (good, random) in data_sets.items():
            data = out / task / f"{name}-data"
            record(expert, data, good, random)
            cells = [task, f"{good} + {random}", f"{evaluation(expert, EPISODES)['return_mean']:.1f}"]
            for agent in agents:
                returns = scores(out / task / f"{name}-{agent}", [agent, task, "--dataset", str(data)], jobs)
                cells.append("; ".join(f"{each:,.1f}" for each in returns))
            print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", choices=["hindsight", "offline"])
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS), help="of the offline page")
    parser.add_argument("--agents", nargs="+", choices=OFFLINE_AGENTS, default=OFFLINE_AGENTS, help="of that page")
    arguments = parser.parse_args()
    out = arguments.out / arguments.page
    if arguments.page == "hindsight":
        hindsight(out, arguments.jobs)
    else:
        offline(out, arguments.jobs, arguments.tasks, arguments.agents)


if __name__ == "__main__":
    main()
