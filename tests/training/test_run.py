"""A `Run` does its bookkeeping for any driver, even one that has no actor, replay client or learner."""

import contextlib
import dataclasses
import pickle
import time

import jax
import numpy as np
import pytest
from helpers import Weights, parameters_of, read, rows, tiny

from acmekit.config import recording
from acmekit.launch.opening import open_run
from acmekit.launch.runner import prepare
from acmekit.training.bound_builder import BoundBuilder
from acmekit.training.checkpointer import DriverState
from acmekit.training.run import Run
from acmekit.training.weights import PolicySnapshot

CHUNK = 100


class ScanningDriver:
    """Its whole state is one count, which a compiled scan raises by a chunk of steps at a time."""

    is_mid_update = False

    def __init__(self, run, agent):
        self._run = run
        self._count = np.int32(0)
        _, parameters = parameters_of(run.context.experiment.builder, agent.spec)
        (self._policy,) = Weights(parameters).get_variables(["policy"])

    def train_a_chunk(self):
        self._count, _ = jax.lax.scan(lambda count, _: (count + 1, None), self._count, None, length=CHUNK)
        self._run.progress.learner_steps += CHUNK // 10
        self._run.record_steps(CHUNK, [{"episode_return": float(self._count)}])

    def save(self):
        return {"count": np.asarray(self._count)}

    def restore(self, state):
        self._count = state["count"]

    def weights(self):
        return PolicySnapshot(self._policy, self._run.progress.counts())

    def state(self):
        return DriverState(self.save(), {})

    def tables(self):
        return []

    def save_replay(self, is_last):
        pass

    def finish(self):
        pass


def launch(context, stop):
    agent = BoundBuilder(context.experiment, context.spaces)
    with contextlib.closing(Run(context, agent, stop, time.monotonic())) as run:
        driver = ScanningDriver(run, agent)
        run.checkpointer.restore(driver)
        with run.driven_by(driver):
            while not run.has_all_steps:
                driver.train_a_chunk()
                run.tick()


def scan(out, steps, callbacks=(), **options):
    experiment = dataclasses.replace(tiny(steps=steps), callbacks=callbacks)
    context = prepare(experiment, out, True, {"eval_episodes": 1, "eval_every": 0} | options)
    record = recording.describe(context.experiment, context.options, context.spaces, context.directory)
    with contextlib.closing(context.prebuilt), open_run(context, record, resume=True, overwrite=False) as opened:
        launch(context, opened.stop)
    return opened.result


def column(out, label, name):
    return [float(row[name]) for row in rows(out, label)]


def test_periodic_work_follows_the_first_chunk_that_passes_each_multiple(tmp_path):
    seen = []
    options = {"eval_every": 250, "checkpoint_every": 150, "keep_checkpoints": None, "callback_every": 200}
    result = scan(tmp_path, 600, lambda state: seen.append((state.step, state.evaluation is not None)), **options)
    assert (result.status, result.actor_steps, result.learner_steps) == ("finished", 600, 60)
    assert column(tmp_path, "evaluator", "actor_steps") == [300, 500, 600]
    assert result.checkpoints == [200, 300, 500, 600]
    assert seen == [(200, False), (300, True), (400, False), (500, True), (600, True)]


def test_a_driver_resumes_from_its_own_state(tmp_path):
    scan(tmp_path, 200)
    assert scan(tmp_path, 400).learner_steps == 40
    assert column(tmp_path, "episodes", "episode_return") == [100, 200, 300, 400]


@pytest.mark.parametrize(
    "options", [{"stop_at_return": -1e9}, {"callbacks": lambda state: state.evaluation is not None}]
)
def test_an_early_stop_saves_and_does_not_evaluate_the_same_weights_again(options, tmp_path):
    result = scan(tmp_path, 1000, eval_every=200, **options)
    assert (result.status, result.stopped_early, result.checkpoints) == ("finished", True, [200])
    assert column(tmp_path, "evaluator", "actor_steps") == [200]


def test_the_status_the_summary_and_the_result_tell_of_one_progress(tmp_path):
    result = scan(tmp_path, 200).read_files()
    status, summary = read(tmp_path, "status"), read(tmp_path, "summary")
    shared = status.keys() & summary.keys()
    assert summary.keys() - shared == {"status", "launcher", "replay", "error", "out"}
    assert all(status[key] == summary[key] for key in shared)
    assert (status["finished"], status["episode_return"]) == (True, 150)

    (tmp_path / "metrics/episodes.csv").unlink()
    copy = pickle.loads(pickle.dumps(result))
    assert dict(copy) == summary and copy.metrics["episodes"]["episode_return"].tolist() == [100, 200]
