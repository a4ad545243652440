"""Ape-X (Horgan et al., 2018): DQN with an epsilon for each actor, and first priorities from the actors."""

import argparse

import acmekit
from acmekit.builders import DQNBuilder, DQNConfig
from acmekit.envs import NamedEnvironment


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", help="the run directory; by default a new one under runs/")
    arguments = parser.parse_args()

    experiment = acmekit.Experiment(
        builder=DQNBuilder(
            DQNConfig(epsilon_per_actor=True, actor_priorities=True, learning_rate_decay_updates=25_000)
        ),
        environment_factory=NamedEnvironment("CartPole-v1"),
        max_num_actor_steps=arguments.steps,
        seed=arguments.seed,
    )
    result = acmekit.run(experiment, arguments.out, launcher="processes", num_actors=2, num_envs=4)
    print(f"evaluation return {result.eval_return:.1f}, in {result.out}")


if __name__ == "__main__":
    main()
