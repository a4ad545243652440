"""One process holds the declared ratio and never deadlocks. A learner that only draws keeps these quick."""

import dataclasses
import json
import os
import tempfile
from pathlib import Path

import acme
import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
from gymnasium import spaces
from helpers import TINY, Sampled, needs_reverb, started, tiny, train
from nodes import HAS_LAUNCHPAD

import acmekit
from acmekit import replay
from acmekit.adders import NStepAdder
from acmekit.builders import Builder, DQNBuilder, DQNConfig, IMPALABuilder, IMPALAConfig
from acmekit.testing import Match

ENGINES = ["memory", pytest.param("reverb", marks=[pytest.mark.long, needs_reverb])]


class Drawing(acme.Learner):
    def __init__(self, datasets):
        self._datasets = datasets

    def step(self):
        for dataset in self._datasets:
            next(dataset)

    def get_variables(self, names):
        return [{}]


class Idle(acme.Actor):
    def __init__(self, adder):
        self._adder = adder

    def select_action(self, observation):
        return np.int32(0)

    def observe_first(self, timestep):
        self._adder.add_first(timestep)

    def observe(self, action, next_timestep):
        self._adder.add(action, next_timestep)

    def update(self, wait=False):
        pass


@dataclasses.dataclass
class Declared(Builder):
    """`tables` are (ratio, minimum size, error buffer, times sampled). The learner reads the first `read` of them."""

    tables: list
    batch: int
    n_step: int = 1
    read: int = 1

    def make_replay_tables(self, environment_spec):
        return [
            replay.Table(
                f"t{index}",
                replay.selectors.Uniform(),
                replay.selectors.Fifo(),
                1000,
                replay.rate_limiters.SampleToInsertRatio(ratio, size, float(buffer))
                if ratio
                else replay.rate_limiters.MinSize(size),
                times,
                signature=NStepAdder.signature(environment_spec),
            )
            for index, (ratio, size, buffer, times) in enumerate(self.tables)
        ]

    def make_adder(self, replay_client, environment_spec=None, policy=None):
        adder = NStepAdder(replay_client, self.n_step)
        adder.write = lambda items: [replay_client.add_batch(f"t{index}", items) for index in range(len(self.tables))]
        return adder

    def make_dataset_iterator(self, replay_client):
        return replay_client.dataset("t0", self.batch)

    def make_policy(self, networks, environment_spec, evaluation=False):
        return None

    def make_actor(self, random_key, policy, environment_spec, variable_source=None, adder=None):
        return Idle(adder)

    def make_learner(
        self, random_key, networks, dataset, logger_fn, environment_spec, replay_client=None, counter=None
    ):
        return Drawing([dataset, *(replay_client.dataset(f"t{index}", self.batch) for index in range(1, self.read))])


def run(builder, steps=120, num_envs=1, engine="memory"):
    experiment = acmekit.Experiment(builder, lambda: Sampled(spaces.Discrete(2), spaces.Discrete(2), length=7), steps)
    with tempfile.TemporaryDirectory() as out:
        result = train(experiment, out, num_envs=num_envs, eval_episodes=0, replay=engine)
    assert result.status == "finished"
    return result


@st.composite
def limiters(draw):
    ratio = draw(st.sampled_from([0.25, 1, 1.5, 8]))
    return ratio, draw(st.integers(1, 30)), max(1, ratio) * draw(st.sampled_from([1, 1.3, 4, 50])), 0


@pytest.mark.parametrize("engine", ENGINES)
@hypothesis.settings(max_examples=20)
@hypothesis.given(limiters(), st.sampled_from([1, 3, 16, 64]), st.integers(1, 7), st.sampled_from([1, 2, 12]))
def test_any_limiter_batch_and_burst_finishes_at_the_declared_ratio(engine, table, batch, n_step, num_envs):
    result, (ratio, size, _, _) = run(Declared([table], batch, n_step), num_envs=num_envs, engine=engine), table
    assert result.tables["t0"]["inserts"] == result.actor_steps
    # The reader may hold a batch and have another on its way.
    assert abs(result.learner_steps * batch - (result.actor_steps - size) * ratio) <= 3 * batch + ratio


@pytest.mark.parametrize("engine", ENGINES)
@hypothesis.settings(max_examples=8)
@hypothesis.given(limiters() | st.just((None, 5, 0, 0)), limiters(), st.sampled_from([2, 8]), st.sampled_from([1, 2]))
def test_two_tables_finish_whether_or_not_their_ratios_agree_or_both_are_read(engine, first, second, batch, read):
    result = run(Declared([first, second], batch, n_step=3, read=read), engine=engine)
    assert result.learner_steps > 0 and all(table["inserts"] == 120 for table in result.tables.values())


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("table", [(1, 1, 1, 1), (4, 10, 8, 2), (None, 1, 0, 1)])
def test_tables_that_drop_sampled_items_finish(table, engine):
    result = run(Declared([table], 8), engine=engine)
    assert result.learner_steps * 8 == pytest.approx(120 * table[3], abs=40)


def test_without_a_ratio_there_is_one_update_for_each_batch_of_steps():
    assert run(Declared([(None, 21, 0, 0)], 8), num_envs=4).learner_steps == 100 / 4


class WithAcmesDataset(Declared):
    def make_dataset_iterator(self, replay_client):
        from acme.datasets import make_reverb_dataset

        return make_reverb_dataset(replay_client.server_address, self.batch, table="t0").as_numpy_iterator()


@pytest.mark.long
@pytest.mark.stack
@needs_reverb
def test_acmes_dataset_with_its_twelve_iterators_finishes_and_lets_python_exit():
    # In a process of its own, because its threads go on polling the stopped server.
    with started(program=[__file__], env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}) as process:
        output, errors = process.communicate(timeout=170)
    assert process.returncode == 0 and len(output.splitlines()) == 2, errors
    for expected, updates, samples in map(json.loads, output.splitlines()):
        assert updates > 20 and samples == pytest.approx(expected, rel=0.1)


@pytest.mark.stack
@needs_reverb
def test_an_adder_that_blocks_on_the_limiter_does_not_block_the_learner():
    class Blocking(Declared):
        def make_adder(self, replay_client):
            if HAS_LAUNCHPAD:  # Acme's adders work on this stack alone.
                from acme.adders.reverb import NStepTransitionAdder

                return NStepTransitionAdder(replay_client, 1, 0.9, priority_fns={"t0": None})
            self.own = NStepAdder(replay.Client(replay_client.server_address), table="t0")
            return self.own

    result = run(builder := Blocking([(4, 10, 4, 0)], 16), steps=300, engine="reverb")
    assert result.tables["t0"]["samples"] == pytest.approx(290 * 4, rel=0.15)
    if hasattr(builder, "own"):
        builder.own.client.close()


def test_batch_256_at_128_samples_per_insert_makes_progress(tmp_path):
    config = TINY | {"batch_size": 256, "num_sgd_steps_per_step": 1, "samples_per_insert": 128, "min_replay_size": 1}
    result = train(tiny(steps=60, builder=DQNBuilder(DQNConfig(**config))), tmp_path)
    assert result.learner_steps == pytest.approx(30, abs=2)


@pytest.mark.parametrize(
    ("size", "ratio", "share"), [(1, 1, 1), (3, 1, 1), (None, 1, 1), (None, 0.5, 0.5), (None, None, 1)]
)
def test_impala_survives_any_queue_and_learns_from_each_unroll_at_most_once(size, ratio, share, tmp_path):
    builder = IMPALABuilder(
        IMPALAConfig(batch_size=4, hidden_sizes=(8,), max_queue_size=size, samples_per_insert=ratio)
    )
    result = train(tiny(Match, 1200, builder), tmp_path, num_envs=3, eval_episodes=0)
    assert result.tables["priority_table"]["inserts"] == 240 >= 4 * result.learner_steps >= 0.9 * share * 240


if __name__ == "__main__":
    for limiter in [(8, 20, 16, 0), (1, 1, 4, 1)]:
        outcome = run(WithAcmesDataset([limiter], 8), steps=400, engine="reverb")
        print([(400 - limiter[1]) * limiter[0], outcome.learner_steps, outcome.tables["t0"]["samples"]])
