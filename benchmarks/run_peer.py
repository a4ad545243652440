"""Times one workload on a peer library and prints a line of JSON. It runs in the peers' own environment."""

import importlib
import json
import sys
import time
from importlib import metadata
from typing import Any

from workloads import EVALUATION_EPISODES, WORKLOADS


def stable_baselines(library: str, agent: str, work: dict[str, Any], seed: int) -> dict[str, Any]:
    """Stable-Baselines3 and SBX share an interface."""
    import gymnasium
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.monitor import Monitor

    module = importlib.import_module({"sb3": "stable_baselines3", "sbx": "sbx"}[library])
    options = {
        "batch_size": work["batch_size"],
        "learning_rate": work["learning_rate"],
        "buffer_size": work["replay_size"],
        "learning_starts": work["warm_up"],
        "train_freq": work["steps_per_burst"],
        "gradient_steps": work["updates_per_burst"],
        "policy_kwargs": {"net_arch": work["hidden_sizes"]},
    }
    if agent == "dqn":
        options |= {
            "target_update_interval": 10,
            "exploration_fraction": work["epsilon_decay_fraction"],
            "exploration_final_eps": work["epsilon_end"],
        }
    started = time.monotonic()
    model = getattr(module, agent.upper())("MlpPolicy", work["environment"], seed=seed, **options)
    model.learn(work["steps"])
    seconds = time.monotonic() - started
    score, _ = evaluate_policy(model, Monitor(gymnasium.make(work["environment"])), EVALUATION_EPISODES)
    version = metadata.version({"sb3": "stable-baselines3", "sbx": "sbx-rl"}[library])
    return {
        "version": version,
        "steps": model.num_timesteps,
        "updates": model._n_updates,
        "seconds": seconds,
        "return": float(score),
    }


if __name__ == "__main__":
    library, agent, seed = sys.argv[1:]
    print(json.dumps(stable_baselines(library, agent, WORKLOADS[agent], int(seed))))
