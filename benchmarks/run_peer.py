"""Times one workload on a peer library and prints a line of JSON. It runs in the peers' own environment."""

import importlib
import json
import os
import sys
import time
from importlib import metadata
from typing import Any
from unittest import mock

from workloads import EVALUATION_EPISODES, EVALUATION_PERIOD, SOLVED, WORKLOADS


def stable_baselines(library: str, agent: str, work: dict[str, Any], seed: int, solve: bool) -> dict[str, Any]:
    """Stable-Baselines3 and SBX share an interface."""
    import gymnasium
    from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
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
    environment = Monitor(gymnasium.make(work["environment"]))
    stopper = EvalCallback(
        environment, StopTrainingOnRewardThreshold(SOLVED), None, EVALUATION_EPISODES, EVALUATION_PERIOD
    )
    model.learn(work["steps"], stopper if solve else None)
    seconds = time.monotonic() - started
    score = stopper.best_mean_reward if solve else evaluate_policy(model, environment, EVALUATION_EPISODES)[0]
    version = metadata.version({"sb3": "stable-baselines3", "sbx": "sbx-rl"}[library])
    return {
        "version": version,
        "steps": model.num_timesteps,
        "updates": model._n_updates,
        "seconds": seconds,
        "return": float(score),
    }


def rllib(work: dict[str, Any], seed: int, solve: bool) -> dict[str, Any]:
    """IMPALA. Its time starts once Ray and the runner are up, and its return is that of its last training episodes."""
    import ray
    from ray.rllib.algorithms.impala import IMPALAConfig

    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Ray's API server is not needed, and would query the cloud providers' metadata addresses.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init("local", include_dashboard=False, log_to_driver=False)
    batch = work["batch_size"] * work["unroll_length"]
    algorithm = (
        IMPALAConfig()
        .environment(work["environment"])
        .env_runners(
            num_env_runners=1,
            num_envs_per_env_runner=work["num_envs"],
            rollout_fragment_length=work["unroll_length"],
            gym_env_vectorize_mode="vector_entry_point",
        )
        .learners(num_learners=0)
        .training(
            train_batch_size_per_learner=batch,
            lr=work["learning_rate"],
            vf_loss_coeff=work["baseline_cost"],
            entropy_coeff=work["entropy_cost"],
            grad_clip=work["max_gradient_norm"],
        )
        .rl_module(
            model_config={"fcnet_hiddens": work["hidden_sizes"], "fcnet_activation": "relu", "vf_share_layers": True}
        )
        .reporting(min_time_s_per_iteration=1)
        .debugging(seed=seed)
        .build_algo()
    )
    started, steps = time.monotonic(), 0
    score = 0.0
    while not score >= SOLVED if solve else steps < work["steps"]:
        result = algorithm.train()
        steps = result.get("num_env_steps_sampled_lifetime", 0)
        score = float(result.get("env_runners", {}).get("episode_return_mean", 0))
    seconds = time.monotonic() - started
    trained = result["learners"]["__all_modules__"]["num_env_steps_trained_lifetime"]
    algorithm.stop()
    ray.shutdown()
    return {
        "version": ray.__version__,
        "steps": int(steps),
        "updates": int(trained // batch),
        "seconds": seconds,
        "return": score,
    }


if __name__ == "__main__":
    library, agent, seed = sys.argv[1:]
    if solve := agent == "solve":
        agent = "impala" if library == "rllib" else "dqn"
    arguments = WORKLOADS[agent], int(seed), solve
    print(json.dumps(rllib(*arguments) if library == "rllib" else stable_baselines(library, agent, *arguments)))
