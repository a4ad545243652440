"""MADDPG's speed beside its environment's own, and its update and compile time against the number of agents."""

import itertools
import tempfile
import time

import jax
import numpy as np
from acme.types import Transition

import acmekit
from acmekit import replay, specs
from acmekit.builders import MADDPGBuilder, MADDPGConfig
from acmekit.envs import NamedEnvironment

TASK, STEPS = "mpe2/simple_spread", 20_000


def environment_alone() -> float:
    environment, started = NamedEnvironment(TASK)(), time.monotonic()
    for step in range(STEPS // 4):
        if step % 25 == 0:
            environment.reset()
        environment.step(dict.fromkeys(environment.agents, step % 5))
    return STEPS // 4 / (time.monotonic() - started)


def training() -> acmekit.RunResult:
    with tempfile.TemporaryDirectory() as out:
        return acmekit.run(
            acmekit.Experiment(MADDPGBuilder(), NamedEnvironment(TASK), STEPS),
            out,
            replay="reverb",
            pack_replay=True,
            eval_episodes=0,
            progress=False,
        )


def learner_times(agents: int, share_weights: bool) -> tuple[float, float]:
    """Seconds to compile, and for one update."""
    builder = MADDPGBuilder(MADDPGConfig(share_weights=share_weights, num_sgd_steps_per_step=2))
    spec = acmekit.make_environment(TASK, N=agents).without_state().spaces.environment_spec()
    size = builder.config.batch_size * 2
    items = specs.zeros(Transition(*spec, spec.observations), size)
    items.observation["presence"][:] = items.next_observation["presence"][:] = specs.ACTING
    dataset = itertools.repeat(replay.ReplaySample(replay.SampleInfo(*np.ones((4, size))), items))
    learner = builder.make_learner(jax.random.PRNGKey(0), builder.make_networks(spec), dataset, None, spec)
    times = []
    for _ in range(4):
        started = time.monotonic()
        learner.step()
        times.append(time.monotonic() - started)
    steady = float(np.median(times[1:]))
    return times[0] - steady, steady / 2


if __name__ == "__main__":
    ceiling, result = environment_alone(), training()
    print(f"{TASK}: {result.steps_per_second:,.0f} steps/s with {result.learner_steps:,} updates, ", end="")
    print(f"{result.steps_per_second / ceiling:.0%} of the environment's own {ceiling:,.0f}")
    print("| Agents | Weights | Compile, s | Update, ms |\n|---|---|---|---|")
    for count, shared in itertools.product((3, 10, 30), (True, False)):
        compiling, updating = learner_times(count, shared)
        print(
            f"| {count} | {'shared' if shared else 'separate'} | {compiling:.1f} | {1000 * updating:,.1f} |", flush=True
        )
