"""SAC on Pendulum."""

import argparse

import acmekit
from acmekit.builders import SACBuilder, SACConfig
from acmekit.envs import NamedEnvironment


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", help="the run directory; by default a new one under runs/")
    arguments = parser.parse_args()

    experiment = acmekit.Experiment(
        builder=SACBuilder(SACConfig(learning_rate=1e-3)),
        environment_factory=NamedEnvironment("Pendulum-v1"),
        max_num_actor_steps=arguments.steps,
        seed=arguments.seed,
    )
    result = acmekit.run(experiment, arguments.out)
    print(f"evaluation return {result.eval_return:.1f}, in {result.out}")


if __name__ == "__main__":
    main()
