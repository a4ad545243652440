"""Times one workload on a peer library and prints a line of JSON. It runs in the peers' own environment."""

import importlib
import json
import os
import sys
import time
from importlib import metadata
from typing import Any
from unittest import mock

from workloads import EVALUATION_EPISODES, EVALUATION_PERIOD, RACE, SBX_RACERS, SOLVED, WORKLOADS


def make_environment(name: str) -> Any:
    import gymnasium
    from stable_baselines3.common.monitor import Monitor

    if not name.startswith("ALE/"):
        return Monitor(gymnasium.make(name))
    game = gymnasium.wrappers.AtariPreprocessing(gymnasium.make(f"ale_py:{name}", frameskip=1), noop_max=0)
    return Monitor(gymnasium.wrappers.FrameStackObservation(game, 4, padding_type="zero"))


def stopper(name: str, num_envs: int = 1) -> Any:
    """A callback that evaluates, and ends the training once the task is solved."""
    from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold

    on_best = StopTrainingOnRewardThreshold(SOLVED)
    return EvalCallback(make_environment(name), on_best, None, EVALUATION_EPISODES, EVALUATION_PERIOD // num_envs)


def stable_baselines(
    library: str, agent: str, work: dict[str, Any], seed: int, solve: bool, callback: Any = None
) -> dict[str, Any]:
    """Stable-Baselines3 and SBX share an interface."""
    from stable_baselines3.common.evaluation import evaluate_policy

    module = importlib.import_module({"sb3": "stable_baselines3", "sbx": "sbx"}[library])
    policy = "MlpPolicy"
    options = {
        "batch_size": work["batch_size"],
        "learning_rate": work["learning_rate"],
        "buffer_size": work["replay_size"],
        "learning_starts": work["warm_up"],
        "train_freq": work["steps_per_burst"],
        "gradient_steps": work["updates_per_burst"],
        "policy_kwargs": {"net_arch": work["hidden_sizes"]},
    }
    if agent != "sac":
        options |= {
            "target_update_interval": work["target_update_steps"],
            "exploration_fraction": work["epsilon_decay_fraction"],
            "exploration_final_eps": work["epsilon_end"],
        }
    if agent == "pong":  # Its CNN ends in the layer of 512.
        policy = "CnnPolicy"
        del options["policy_kwargs"]
    training = make_environment(work["environment"])
    callback = stopper(work["environment"]) if solve else callback
    started = time.monotonic()
    model = (module.SAC if agent == "sac" else module.DQN)(policy, training, seed=seed, **options)
    model.learn(work["steps"], callback)
    seconds = time.monotonic() - started
    score = None
    if solve:
        score = float(callback.best_mean_reward)
    elif episodes := work.get("evaluation_episodes", EVALUATION_EPISODES):
        score = float(evaluate_policy(model, make_environment(work["environment"]), episodes)[0])
    version = metadata.version({"sb3": "stable-baselines3", "sbx": "sbx-rl"}[library])
    return {
        "version": version,
        "steps": model.num_timesteps,
        "updates": model._n_updates,
        "seconds": seconds,
        "return": score,
    }


def proximal(library: str, work: dict[str, Any], seed: int, callback: Any = None) -> dict[str, Any]:
    """The PPO of Stable-Baselines3 or of SBX."""
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    module = importlib.import_module({"sb3": "stable_baselines3", "sbx": "sbx"}[library])
    training = make_vec_env(work["environment"], work["num_envs"], seed)
    started = time.monotonic()
    model = module.PPO(
        "MlpPolicy",
        training,
        n_steps=work["unroll_length"],
        batch_size=work["batch_size"],
        n_epochs=work["num_epochs"],
        learning_rate=work["learning_rate"],
        gamma=work["discount"],
        gae_lambda=work["gae_lambda"],
        policy_kwargs={"net_arch": work["hidden_sizes"]},
        seed=seed,
    )
    model.learn(work["steps"], callback)
    seconds = time.monotonic() - started
    return {
        "version": metadata.version({"sb3": "stable-baselines3", "sbx": "sbx-rl"}[library]),
        "steps": model.num_timesteps,
        # Their own count is of epochs.
        "updates": model._n_updates * work["num_envs"] * work["unroll_length"] // work["batch_size"],
        "seconds": seconds,
        "return": float(evaluate_policy(model, make_environment(work["environment"]), EVALUATION_EPISODES)[0]),
    }


def solve_with_ppo(seed: int) -> dict[str, Any]:
    """Stable-Baselines3's PPO on CartPole, with RL Zoo's settings."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    model = PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", 8, seed),
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        learning_rate=lambda left: 1e-3 * left,
        clip_range=lambda left: 0.2 * left,
        seed=seed,
    )
    callback = stopper("CartPole-v1", num_envs=8)
    model.learn(100_000, callback)
    return {"steps": model.num_timesteps, "return": float(callback.best_mean_reward)}


def race(racer: str, seed: int) -> dict[str, Any]:
    """An agent of SBX, until it reaches the race's return. It starts to learn as early as acmekit's CrossQ."""
    import sbx
    from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold

    agent, options = SBX_RACERS[racer]
    training, evaluation = (make_environment(RACE["environment"]) for _ in range(2))
    model = getattr(sbx, agent)("MlpPolicy", training, learning_starts=2_000, seed=seed, **options)
    on_best = StopTrainingOnRewardThreshold(RACE["return"])
    callback = EvalCallback(evaluation, on_best, None, RACE["episodes"], RACE["period"])
    model.learn(RACE["steps"], callback)
    return {"steps": model.num_timesteps, "return": float(callback.best_mean_reward)}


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


def measure(library: str, agent: str, seed: int) -> dict[str, Any]:
    if agent == "race":
        return race(library, seed)
    if library == "sb3-ppo":
        return solve_with_ppo(seed)
    if solve := agent == "solve":
        agent = "impala" if library == "rllib" else "dqn"
    if agent.startswith("ppo"):
        return proximal(library, WORKLOADS[agent], seed)
    if library == "rllib":
        return rllib(WORKLOADS[agent], seed, solve)
    return stable_baselines(library, agent, WORKLOADS[agent], seed, solve)


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
