"""DQN as a Launchpad program that this script launches itself. It needs the Python 3.10 stack."""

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
        builder=DQNBuilder(DQNConfig(learning_rate_decay_updates=25_000)),
        environment_factory=NamedEnvironment("CartPole-v1"),
        max_num_actor_steps=arguments.steps,
        seed=arguments.seed,
    )
    program = acmekit.make_launchpad_program(experiment, arguments.out, num_actors=2, num_envs=4)

    import launchpad  # After acmekit, which loads the libpython that it links.

    launchpad.launch(program, "local_mp", terminal="current_terminal").wait()


if __name__ == "__main__":
    main()
