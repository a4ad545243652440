"""Where a run acts and learns when JAX has an accelerator, for which a second simulated CPU device stands in.

JAX fixes the number of simulated devices when it starts, so the one test runs this file as a script.
"""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import TINY, rows, tiny, train

import acmekit
from acmekit.actors import Actor, Policy, PolicyOutput
from acmekit.actors.policy_call import PolicyCall
from acmekit.builders import BCBuilder, BCConfig, DQNBuilder, DQNConfig
from acmekit.runs import RunDirectory
from acmekit.runs.status import Progress
from acmekit.testing import Match
from acmekit.types import Counts

# Two devices cannot share a batch of 15, so the learner stays on the default one.
CONFIG = DQNConfig(**TINY | {"batch_size": 15})


@pytest.mark.long
@pytest.mark.stack
def test_placement_beside_a_simulated_accelerator(tmp_path):
    environment = os.environ | {
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count=2",
        "JAX_CPU_ENABLE_ASYNC_DISPATCH": "true",  # As a GPU's calls return before they are computed.
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, __file__, str(tmp_path)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=170)
    assert result.returncode == 0, result.stderr


def test_acting_on_an_accelerator_is_refused_without_one(tmp_path):
    with pytest.raises(acmekit.UsageError, match="no accelerator to act on"):
        train(tiny(), tmp_path, act_on="accelerator")


class Noting(DQNBuilder):
    """Notes the devices on which its learner keeps the weights, and on which its training actor steps."""

    def __init__(self):
        super().__init__(CONFIG)
        self.learning, self.acting = set(), set()

    def make_policy(self, networks, environment_spec, evaluation=False):
        own = super().make_policy(networks, environment_spec, evaluation)

        def step(params, state, inputs, key):
            return own.step(params, (), inputs, key)._replace(state=state + 1)

        return dataclasses.replace(own, step=step, initial_state=np.int32(0))

    def make_actor(self, random_key, policy, environment_spec, variable_source=None, adder=None):
        learning, acting = self.learning, self.acting

        class NotingActor(Actor):
            def observe_batch(self, action, step):
                super().observe_batch(action, step)
                if adder:
                    learning.update(jax.tree.leaves(variable_source.get_variables(["policy"]))[0].devices())
                    acting.update(self.state_and_key(1)[0].devices())

        return NotingActor(random_key, policy, environment_spec, variable_source, adder)


def weights_of(out):
    return RunDirectory(out).checkpoints.latest().contents["learner.safetensors"]


def check_a_small_policy_acts_on_the_cpu_unless_told_otherwise(out, cpu, accelerator):
    for act_on, device in [("auto", cpu), ("accelerator", accelerator)]:
        builder = Noting()
        train(tiny(builder=builder), out / act_on, act_on=act_on, eval_episodes=0)
        assert (builder.acting, builder.learning) == ({device}, {accelerator})
        assert Progress.read(RunDirectory(out / act_on)).accelerator == accelerator.device_kind
    assert weights_of(out / "auto") == weights_of(out / "accelerator")


def check_a_large_step_runs_on_the_accelerator_unless_told_otherwise(cpu, accelerator):
    def step(params, state, inputs, key):
        return PolicyOutput((inputs.observation @ params).argmax(-1), state + 1)

    policy, params = Policy(step, np.int32(0)), jax.device_put(np.ones((512, 512), np.float32))
    for size, act_on, device in [(4, "auto", cpu), (64, "auto", accelerator), (64, "cpu", cpu)]:
        call = PolicyCall(policy, jax.random.PRNGKey(0), np.zeros(size, np.float32), (), act_on)
        for _ in range(2):
            call(params, np.ones((size, 512), np.float32), 0.0, False, Counts())
        assert call.state.devices() == {device}
    assert policy.compiled_actor_step._cache_size() == 3


def check_an_offline_run_feeds_ahead_and_still_makes_exactly_its_updates(out):
    acmekit.record(out / "auto", out / "set", tiny(builder=Noting()), episodes=10)
    config = BCConfig(dataset=str(out / "set"), hidden_sizes=(8,), batch_size=15, num_sgd_steps_per_step=4)
    experiment = acmekit.Experiment(BCBuilder(config), Match, updates=55)
    for name, overlap in [("ahead", True), ("in_turns", False)]:
        train(experiment, out / name, overlap=overlap, eval_every=20)
        assert [int(row["learner_steps"]) for row in rows(out / name, "evaluator")] == [20, 40, 55]
    assert weights_of(out / "ahead") == weights_of(out / "in_turns")


if __name__ == "__main__":
    folder, (host_cpu, second) = Path(sys.argv[1]), jax.local_devices()
    jax.config.update("jax_default_device", second)
    check_a_small_policy_acts_on_the_cpu_unless_told_otherwise(folder, host_cpu, second)
    check_a_large_step_runs_on_the_accelerator_unless_told_otherwise(host_cpu, second)
    check_an_offline_run_feeds_ahead_and_still_makes_exactly_its_updates(folder)
