"""DQN with demonstrations in a second table, beside plain DQN, on a task that pays only for 12 right turns in a row."""

import argparse
import csv
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import acmekit
from acmekit.builders import DQNBuilder, DQNConfig, SecondTableBuilder
from acmekit.testing import Corridor

LENGTH, EPISODES = 12, 5


def make_task() -> Corridor:
    return Corridor(LENGTH)


def expert_episodes(environment_spec: Any) -> Iterator[list[tuple[Any, Any]]]:
    environment = acmekit.make_environment("acmekit.testing:Corridor", length=LENGTH)
    for _ in range(EPISODES):
        episode = [(None, environment.reset())]
        while not episode[-1][1].last():
            action = np.int32(episode[-1][1].observation[0] % 2)
            episode.append((action, environment.step(action)))
        yield episode


class DQNFromDemonstrations(SecondTableBuilder):
    config_class = DQNConfig
    wrapped_class = DQNBuilder

    def __init__(self, config: DQNConfig | None = None) -> None:
        super().__init__(DQNBuilder(config), name="demonstrations", demonstrations=expert_episodes, share=0.25)


def steps_to_solve(builder: Any, steps: int, seed: int) -> str:
    with tempfile.TemporaryDirectory() as out:
        experiment = acmekit.Experiment(builder, make_task, steps, seed)
        acmekit.run(experiment, out, num_envs=8, eval_every=200, eval_episodes=1, progress=False, stop_at_return=1)
        with open(Path(out, "metrics", "evaluator.csv")) as file:
            solved = [row["actor_steps"] for row in csv.DictReader(file) if float(row["return_mean"]) == 1]
    return f"{int(solved[0]):,}" if solved else f"over {steps:,}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30_000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        shown = steps_to_solve(DQNFromDemonstrations(), arguments.steps, seed)
        plain = steps_to_solve(DQNBuilder(), arguments.steps, seed)
        print(f"seed {seed}: solved in {shown} steps with demonstrations, and {plain} without", flush=True)


if __name__ == "__main__":
    main()
