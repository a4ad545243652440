"""MADDPG on the speaker and listener task."""

import argparse

import acmekit
from acmekit.builders import MADDPGBuilder, MADDPGConfig
from acmekit.envs import NamedEnvironment


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", help="the run directory; by default a new one under runs/")
    arguments = parser.parse_args()

    experiment = acmekit.Experiment(
        builder=MADDPGBuilder(MADDPGConfig(n_step=5, discount=0.9)),
        environment_factory=NamedEnvironment("mpe2/simple_speaker_listener_v4"),
        max_num_actor_steps=arguments.steps,
        seed=arguments.seed,
    )
    result = acmekit.run(experiment, arguments.out)
    print(f"evaluation return {result.eval_return:.1f}, in {result.out}")


if __name__ == "__main__":
    main()
