"""Steps per second against the number of actors, on an environment that waits 10 ms a step."""

import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from harness import print_head, print_row, spread

import acmekit
from acmekit.builders import DQNBuilder, DQNConfig
from acmekit.runs.metrics import read_rows

STEPS_PER_ACTOR, REPEATS = 3_000, 3


class Slow(gymnasium.Wrapper):
    def step(self, action: Any) -> Any:
        time.sleep(0.01)
        return super().step(action)


def make_task() -> gymnasium.Env:
    return Slow(gymnasium.make("CartPole-v1"))


def measure(num_actors: int) -> tuple[float, float]:
    """The speed over the second half of the steps, and the speed with start-up included."""
    builder = DQNBuilder(DQNConfig(samples_per_insert=8, variable_update_period=32))
    experiment = acmekit.Experiment(builder, make_task, STEPS_PER_ACTOR * num_actors)
    with tempfile.TemporaryDirectory() as out:
        result = acmekit.run(
            experiment, out, launcher="processes", num_actors=num_actors, eval_episodes=0, progress=False
        )
        rows = read_rows(Path(out, "metrics", "actors.csv"))
    half = next(row for row in rows if int(row["actor_steps"]) >= result.actor_steps / 2)
    steady = (result.actor_steps - int(half["actor_steps"])) / (result.train_seconds - float(half["seconds"]))
    return steady, result.steps_per_second


def main() -> None:
    results = {1: [], 16: []}
    for _ in range(REPEATS):
        for count, repeats in results.items():
            repeats.append(measure(count))
    print_head("Actors", "Steps/s, second half", "Over one actor", "Steps/s, with start-up", "Over one actor")
    for count, repeats in results.items():
        speeds, gains = np.transpose(repeats), np.transpose(repeats) / np.transpose(results[1])
        print_row(count, spread(speeds[0]), spread(gains[0], 1), spread(speeds[1]), spread(gains[1], 1))


if __name__ == "__main__":
    main()
