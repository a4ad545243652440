"""A learner that splits its batches over several devices makes the updates of a learner on one.

JAX fixes the number of simulated devices when it starts, so the one test runs this file as a script.
"""

import contextlib
import itertools
import logging
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import optax
import pytest
from helpers import spec_of

from acmekit import builders
from acmekit.learners import Learner, LossOutput, Part
from acmekit.replay import ReplaySample, SampleInfo
from acmekit.testing import Corridor, Recall

DEVICES = 4
SMALL = {"hidden_sizes": (8,), "batch_size": 8}


@pytest.mark.long
@pytest.mark.stack
def test_updates_on_four_devices_equal_those_on_one():
    environment = os.environ | {
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count={DEVICES}",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    result = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True, timeout=150)
    assert result.returncode == 0, result.stderr


class Recorded:
    """A learner on the first few devices, with the metrics and priorities that it has given."""

    def __init__(self, devices, parts, losses, samples, batch_size, **options):
        self.metrics = []
        self.priorities = []
        with mock.patch.object(jax, "local_devices", return_value=jax.local_devices()[:devices]):
            self.learner = Learner(
                jax.random.PRNGKey(0),
                parts,
                losses,
                itertools.cycle(samples),
                batch_size,
                update_priorities=lambda keys, priorities: self.priorities.append((keys, priorities)),
                logger=SimpleNamespace(write=self.metrics.append),
                **options,
            )

    def after(self, steps):
        for _ in range(steps):
            self.learner.step()
        return self.learner.save(), self.learner.get_variables(["policy"]), self.metrics, self.priorities


def assert_close(actual, expected):
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-5), actual, expected)


def sample_of(data, size):
    probability = np.random.default_rng(size).uniform(0.01, 0.1, size)
    return ReplaySample(SampleInfo(np.arange(size, dtype=np.uint64), probability, *np.ones((2, size))), data)


def random_samples(builder, spec):
    """Three dataset elements of random items."""
    random = np.random.default_rng(0)
    size = builder.config.batch_size * builder.config.num_sgd_steps_per_step
    signature = builder.make_replay_tables(spec)[0].info.signature

    def filled(leaf):
        dtype = getattr(leaf.dtype, "as_numpy_dtype", leaf.dtype)  # Reverb's are TensorFlow's.
        numbers = random.uniform(size=(size, *leaf.shape))
        return (numbers if np.issubdtype(dtype, np.floating) else numbers < 0.7).astype(dtype)

    return [sample_of(jax.tree.map(filled, signature), size) for _ in range(3)]


def next_program(learner):
    """Takes a step, and gives the batches that the compiled function got and its text."""
    compiled = learner._compiled
    with mock.patch.object(learner, "_compiled", wraps=compiled) as spy:
        learner.step()
    _, batches = spy.call_args.args
    return batches, compiled.lower(learner._state, batches).compile().as_text()


@contextlib.contextmanager
def messages_of(logger_name):
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger(logger_name)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)


def check_agent(builder, environment):
    """Compares three steps with those on one device, and gives the text of the partitioned program."""
    spec = spec_of(environment)
    networks = builder.make_networks(spec)
    parts = builder.make_parts(jax.random.PRNGKey(1), networks, spec)
    samples = random_samples(builder, spec)
    batch_size = builder.config.batch_size
    one, several = (
        Recorded(devices, parts, builder.make_loss(networks, spec), samples, batch_size) for devices in (1, DEVICES)
    )
    assert_close(several.after(3), one.after(3))
    assert len(several.priorities) == 3
    assert several.learner._compiled._cache_size() == 1

    batches, program = next_program(several.learner)
    share = (builder.config.num_sgd_steps_per_step, batch_size // DEVICES)
    for leaf in jax.tree.leaves(batches):
        assert [shard.data.shape[:2] for shard in leaf.addressable_shards] == [share] * DEVICES
    assert "all-reduce" in program
    return program


def regression(devices, batch_size, items):
    """A learner of one linear layer, whose priorities are its errors."""

    def loss(parameters, batch, key):
        errors = (batch.data["inputs"] @ parameters.online["weights"] - batch.data["target"]) ** 2
        return LossOutput(errors.mean(), priorities=errors)

    inputs = np.random.default_rng(0).standard_normal((items, 3), np.float32)
    target = np.float32(1) if items <= batch_size else np.ones(items, np.float32)
    parts = {"weights": Part(np.zeros(3, np.float32), optax.sgd(0.1), acts=True)}
    return Recorded(devices, parts, loss, [sample_of({"inputs": inputs, "target": target}, items)], batch_size)


def check_the_state_is_donated_and_moves_between_device_counts_without_compiling_again():
    one, several = regression(1, 8, 16), regression(DEVICES, 8, 16)
    learner = several.learner
    learner.step()
    donated = jax.tree.leaves(learner._state)
    (policy,) = learner.get_variables(["policy"])
    learner.step()
    assert all(leaf.is_deleted() for leaf in donated)
    assert policy["weights"].devices() == {jax.local_devices()[0]}
    assert_close([policy], one.after(1)[1])

    learner.restore(one.learner.save())
    assert learner.get_variables(["policy"])[0]["weights"].devices() == {jax.local_devices()[0]}
    assert_close(several.after(1)[0], one.after(1)[0])
    learner.warm_start(lambda weights: weights)
    one.learner.restore(learner.save())
    assert_close(several.after(1)[0], one.after(1)[0])
    assert learner._compiled._cache_size() == 1


def check_any_size_works_and_the_log_says_how_many_devices_share_it():
    for batch_size, items, devices, message in [
        (8, 4, 4, "each batch of 8 over 4 devices"),
        (8, 3, 4, "element of 3 items cannot be split"),
        (6, 12, 3, "uses 3 of 4 devices"),
        (5, 5, 1, "uses 1 of 4 devices"),
    ]:
        with messages_of("acmekit.learners.sharding") as messages:
            several = regression(DEVICES, batch_size, items)
            assert_close(several.after(2), regression(1, batch_size, items).after(2))
        assert sum(message in line for line in messages) == 1, messages
        assert len(several.learner._state.key.devices()) == devices


def check_it_works_without_jit():
    expected = regression(1, 8, 16).after(1)
    several = regression(DEVICES, 8, 16)
    with jax.disable_jit():
        assert_close(several.after(1), expected)


if __name__ == "__main__":
    assert jax.local_device_count() == DEVICES
    check_the_state_is_donated_and_moves_between_device_counts_without_compiling_again()
    check_any_size_works_and_the_log_says_how_many_devices_share_it()
    check_it_works_without_jit()
    dqn = builders.DQNConfig(**SMALL, num_sgd_steps_per_step=3, priority_exponent=0.6, target_update_period=4)
    assert "all-to-all" not in check_agent(builders.DQNBuilder(dqn), Corridor(4))
    r2d2 = builders.R2D2Config(
        **SMALL, num_sgd_steps_per_step=1, lstm_size=4, burn_in_length=1, trace_length=2, n_step=1
    )
    check_agent(builders.R2D2Builder(r2d2), Recall())
