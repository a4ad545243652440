"""R2D2 on a CartPole whose velocities must be remembered."""

import argparse

import acmekit
from acmekit.builders import R2D2Builder, R2D2Config
from acmekit.envs import NamedEnvironment


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", help="the run directory; by default a new one under runs/")
    arguments = parser.parse_args()

    experiment = acmekit.Experiment(
        builder=R2D2Builder(R2D2Config(discount=0.995, learning_rate_decay_updates=9_000)),
        environment_factory=NamedEnvironment("acmekit/StatelessCartPole-v0"),
        max_num_actor_steps=arguments.steps,
        seed=arguments.seed,
    )
    result = acmekit.run(experiment, arguments.out, num_envs=16)
    print(f"evaluation return {result.eval_return:.1f}, in {result.out}")


if __name__ == "__main__":
    main()
