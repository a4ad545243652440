"""Steps per second against the number of actors, on an environment that waits 10 ms a step.

It uses the default engine of the Python that runs it.
"""

import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium

import acmekit
from acmekit.builders import DQNBuilder, DQNConfig
from acmekit.runs.metrics import read_rows

STEPS_PER_ACTOR = 3_000


class Slow(gymnasium.Wrapper):
    def step(self, action: Any) -> Any:
        time.sleep(0.01)
        return super().step(action)


def make_task() -> gymnasium.Env:
    return Slow(gymnasium.make("CartPole-v1"))


def measure(num_actors: int) -> tuple[float, float, int]:
    """The speed over the second half of the steps, the speed with start-up included, and the updates."""
    builder = DQNBuilder(DQNConfig(samples_per_insert=8, variable_update_period=32))
    experiment = acmekit.Experiment(builder, make_task, STEPS_PER_ACTOR * num_actors)
    with tempfile.TemporaryDirectory() as out:
        result = acmekit.run(
            experiment, out, launcher="processes", num_actors=num_actors, eval_episodes=0, progress=False
        )
        rows = read_rows(Path(out, "metrics", "actors.csv"))
    half = next(row for row in rows if int(row["actor_steps"]) >= result.actor_steps / 2)
    steady = (result.actor_steps - int(half["actor_steps"])) / (result.train_seconds - float(half["seconds"]))
    return steady, result.steps_per_second, result.learner_steps


if __name__ == "__main__":
    print("| Actors | Steps/s, second half | Steps/s, with start-up | Updates |\n|---|---|---|---|")
    results = {count: measure(count) for count in (1, 4, 16)}
    steady_alone, overall_alone, _ = results[1]
    for count, (steady, overall, updates) in results.items():
        speeds = f"{steady:,.0f} ({steady / steady_alone:.1f}×) | {overall:,.0f} ({overall / overall_alone:.1f}×)"
        print(f"| {count} | {speeds} | {updates:,} |")
