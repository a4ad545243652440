"""The scores of docs/wrappers.md, as Markdown rows. Repeat the command to resume."""

import argparse
from pathlib import Path

import numpy as np
from results import evaluation
from shapes import EPISODES, SEEDS, record, scores, train

import acmekit

DEEP_SEA_20 = "bsuite/deep_sea/5"
# bsuite passes a size once under this share of the episodes so far have left the best path, within this many.
BAD_SHARE, MOST_EPISODES = 0.9, 10_000


def episodes_to_pass(out: Path) -> str:
    returns = acmekit.load_result(out).metrics["episodes"]["episode_return"][:MOST_EPISODES]
    is_bad = returns < 0.5  # Only the best path earns the treasure.
    (passing,) = np.nonzero(is_bad.cumsum() < BAD_SHARE * np.arange(1, len(returns) + 1))
    return f"{passing[0] + 1:,}" if len(passing) else f"not in {len(returns):,}"


def rnd(out: Path, jobs: int) -> None:
    commands = {out / f"seed{seed}": ["dqn", DEEP_SEA_20, "--with", "rnd", "--seed", str(seed)] for seed in SEEDS}
    train(commands, jobs)
    print(f"| Episodes until bsuite's test is passed | {'; '.join(map(episodes_to_pass, commands))} |")


def gail(out: Path, jobs: int) -> None:
    """Each agent imitates ten episodes of an expert that it has trained with rewards."""
    for agent, task, steps in [("ppo", "CartPole-v1", 200_000), ("sac", "Pendulum-v1", 15_000)]:
        expert, data = out / task / "expert", out / task / "data"
        train({expert: [agent, task]}, jobs)
        record(expert, data, 10)
        arguments = [agent, task, "--with", "gail", "--dataset", str(data), "--steps", str(steps)]
        returns = "; ".join(f"{each:,.1f}" for each in scores(out / task, arguments, jobs))
        own = evaluation(expert, EPISODES)["return_mean"]
        print(f"| {task}, return after {steps:,} steps | {returns} | The expert: {own:,.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wrapper", choices=["rnd", "gail"])
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    measure = rnd if arguments.wrapper == "rnd" else gail
    measure(arguments.out / arguments.wrapper, arguments.jobs)


if __name__ == "__main__":
    main()
