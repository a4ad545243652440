"""DQN's updates on images: several in a compiled call, as by default, against one in each call."""

import argparse
import itertools
import time
from collections.abc import Callable

import haiku as hk
import jax
import numpy as np
from acme.types import Transition
from harness import print_head, print_row, spread

from acmekit import protocols, replay, specs
from acmekit.builders import DQNBuilder, DQNConfig
from acmekit.system.devices import dispatch_synchronously

BATCH_SIZE = 32
NUM_ACTIONS = 6


def own_network(observation: jax.Array) -> jax.Array:
    """MinAtar's network, as a user would write it."""
    features = jax.nn.relu(hk.Conv2D(16, 3, padding="VALID")(observation.astype(np.float32) / 255))
    return hk.nets.MLP([128, NUM_ACTIONS])(hk.Flatten()(features))


# An image's shape, and the network. None stands for the default one.
CASES = {
    "Default torso, 4×84×84": ((4, 84, 84), None),
    "Own hk.Conv2D, 10×10×4": ((10, 10, 4), own_network),
}


def make_learner(shape: tuple[int, ...], network: Callable | None, updates_per_call: int) -> protocols.Learner:
    """A learner that is given the same random images again and again, and has made its first step."""
    config = DQNConfig(
        batch_size=BATCH_SIZE, num_sgd_steps_per_step=updates_per_call, hidden_sizes=(512,), layer_norm=False
    )
    number = specs.Array((), np.float32)
    spec = specs.EnvironmentSpec(specs.Array(shape, np.uint8), specs.DiscreteArray(NUM_ACTIONS), number, number)
    size = BATCH_SIZE * updates_per_call
    random = np.random.default_rng(0)
    images, next_images = random.integers(256, size=(2, size, *shape), dtype=np.uint8)
    actions = random.integers(NUM_ACTIONS, size=size, dtype=np.int32)
    items = Transition(images, actions, random.random(size, np.float32), np.ones(size, np.float32), next_images)
    sample = replay.ReplaySample(replay.SampleInfo(np.arange(size, dtype=np.uint64), *np.ones((3, size))), items)
    builder = DQNBuilder(config)
    networks = network or builder.make_networks(spec)
    learner = builder.make_learner(jax.random.PRNGKey(0), networks, itertools.repeat(sample), None, spec)
    learner.step()
    return learner


def milliseconds_per_update(learner: protocols.Learner, seconds: float) -> float:
    start = time.perf_counter()
    first = learner.updates
    while time.perf_counter() < start + seconds:
        learner.step()
    return 1000 * (time.perf_counter() - start) / (learner.updates - first)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3.0, help="the length of each measurement")
    arguments = parser.parse_args()
    dispatch_synchronously()
    print_head(f"Network, JAX {jax.__version__}", "Default, ms an update", "One update a call", "Ratio of speeds")
    for name, (shape, network) in CASES.items():
        default = make_learner(shape, network, DQNConfig().num_sgd_steps_per_step)
        single = make_learner(shape, network, 1)
        default_times = []
        single_times = []
        for _ in range(arguments.repeats):
            default_times.append(milliseconds_per_update(default, arguments.seconds))
            single_times.append(milliseconds_per_update(single, arguments.seconds))
        ratios = list(np.divide(single_times, default_times))
        print_row(name, spread(default_times, 2), spread(single_times, 2), spread(ratios, 2))


if __name__ == "__main__":
    main()
