"""Plays each side of a simple_adversary run against random opponents: `python benchmarks/adversary.py RUN`."""

import sys
from collections.abc import Callable

import numpy as np
from mpe2 import simple_adversary_v3

import acmekit

EPISODES = 200


def returns(policy: Callable[..., dict], trained: str, scored: str) -> np.ndarray:
    """One agent's returns, when those whose names start with `trained` follow the policy and the rest act at random."""
    environment, random, totals = simple_adversary_v3.parallel_env(), np.random.default_rng(0), np.zeros(EPISODES)
    for episode in range(EPISODES):
        observations, _ = environment.reset(seed=episode)
        while environment.agents:
            chosen = policy(observations)
            actions = {agent: chosen[agent] if agent.startswith(trained) else random.integers(5) for agent in chosen}
            observations, rewards, *_ = environment.step(actions)
            totals[episode] += rewards[scored]
    return totals


if __name__ == "__main__":
    loaded = acmekit.load_policy(sys.argv[1])
    for side in ("agent", "adversary"):
        for who, label in ((side, "trained"), ("nobody", "random")):
            each = returns(loaded, who, f"{side}_0")
            print(f"{label} {side} against random opponents: {each.mean():.1f} ± {each.std() / EPISODES**0.5:.1f}")
