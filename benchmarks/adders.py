"""Steps per second that the adders write, beside Acme's. Acme's need the Python 3.10 stack."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import dm_env
import numpy as np
from harness import print_head, print_row, spread

from acmekit import make_environment, replay
from acmekit.adders import NStepAdder, SequenceAdder
from acmekit.types import BatchStep

EPISODE, LENGTH, PERIOD, N_STEP, SECONDS = 200, 20, 19, 3, 2.0
SPEC = make_environment("CartPole-v1").spaces.environment_spec()


def one_at_a_time(adder: Any, _: int) -> None:
    observation, one = np.ones(4, np.float32), np.float32(1)
    adder.add_first(dm_env.restart(observation))
    for step in range(1, EPISODE + 1):
        adder.add(np.int32(0), (dm_env.truncation if step == EPISODE else dm_env.transition)(one, observation, one))


def batched(adder: Any, size: int) -> None:
    observation, ones, every = np.ones((size, 4), np.float32), np.ones(size, np.float32), np.ones(size, bool)
    adder.add_first_batch(observation, every)
    for step in range(1, EPISODE + 1):
        adder.add_batch(np.zeros(size, np.int32), BatchStep(observation, ones, ones, every & (step == EPISODE), every))
    adder.write_held()
    adder.client.flush()


def in_chunks(adder: Any, size: int) -> None:
    """As in a run."""
    adder.write_in_chunks()
    batched(adder, size)


def speeds(make_adder: Callable[[Any], Any], signature: Any, play: Any, size: int, engine: str) -> list[float]:
    selectors, limiter = replay.selectors, replay.rate_limiters.MinSize(1)
    table = replay.Table("priority_table", selectors.Uniform(), selectors.Fifo(), 10**5, limiter, signature=signature)
    with replay.ReplayBuffer(tables=[table], engine=engine) as buffer:
        buffer.client.blocking = True
        adder, found = make_adder(buffer.client), []
        for _ in range(3):
            started, steps = time.monotonic(), 0
            while time.monotonic() - started < SECONDS:
                play(adder, size)
                steps += EPISODE * size
            found.append(steps / (time.monotonic() - started))
        del adder  # Acme's keeps its stream open.
    return found


def main() -> None:
    replay.Table  # noqa: B018 (loads TensorFlow quietly, before Acme's adders do)
    from acme.adders import reverb as theirs

    cases = {
        "n-step": (
            (
                lambda client: theirs.NStepTransitionAdder(client, N_STEP, 0.99),
                theirs.NStepTransitionAdder.signature(SPEC),
            ),
            (lambda client: NStepAdder(client, N_STEP), NStepAdder.signature(SPEC)),
        ),
        "sequence": (
            (
                lambda client: theirs.SequenceAdder(client, LENGTH, PERIOD),
                theirs.SequenceAdder.signature(SPEC, (), LENGTH),
            ),
            (lambda client: SequenceAdder(client, LENGTH, PERIOD), SequenceAdder.signature(SPEC, (), LENGTH)),
        ),
    }
    print_head("Adder", "Library", "Environments", "Steps/s, median (range)", "Ratio")
    for name, (acmes, ours) in cases.items():
        baseline = speeds(*acmes, one_at_a_time, 1, "reverb")
        print_row(name, "acme", 1, spread(baseline), "")
        for engine, size in [("reverb", 1), ("reverb", 16), ("memory", 16)]:
            for play, manner in [(batched, "at once"), (in_chunks, "in chunks")]:
                found = speeds(*ours, play, size, engine)
                ratio = statistics.median(found) / statistics.median(baseline)
                print_row(name, f"acmekit on {engine}, {manner}", size, spread(found), f"{ratio:.1f}×")


if __name__ == "__main__":
    main()
