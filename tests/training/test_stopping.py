"""How a run ends, what it keeps, and what it says of that."""

import shutil
import signal

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import TINY, needs_reverb, tiny, train

import acmekit
from acmekit.builders import DQNBuilder, DQNConfig
from acmekit.runs import RunDirectory
from acmekit.runs.summary import stop_message
from acmekit.system.stopping import Stopped
from acmekit.training.callbacks import asks_to_finish


@pytest.mark.parametrize("answer", [True, np.True_, jnp.array(2) > 1])
def test_true_finishes_a_run(answer):
    assert asks_to_finish(answer)


@pytest.mark.parametrize("answer", [None, False, np.False_, 1, 17, "text", [True], np.ones(2, bool)])
def test_nothing_else_does(answer):
    assert not asks_to_finish(answer)


def size_after(steps, out, settings=None, **options):
    experiment = tiny(steps=steps, **settings or {})
    return train(experiment, out, resume=True, eval_episodes=0, **options).tables["priority_table"]["size"]


@pytest.mark.parametrize("engine", ["memory", pytest.param("reverb", marks=[pytest.mark.stack, needs_reverb])])
def test_a_run_keeps_its_replay_unless_its_tables_change(engine, tmp_path):
    assert size_after(100, tmp_path, replay=engine, callbacks=lambda state: 5, callback_every=1) == 100
    assert size_after(200, tmp_path, {"learning_rate": 0.1}) == 200
    assert size_after(250, tmp_path, {"max_replay_size": 500}) == 50


def test_a_run_that_starts_again_has_no_old_items(tmp_path):
    size_after(100, tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    shutil.rmtree(tmp_path / "metrics")
    assert size_after(150, tmp_path) == 150


def test_replay_above_the_limit_is_saved_only_on_request(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("acmekit.training.replay_tables.MAX_DEFAULT_BYTES", 100)
    size_after(100, tmp_path)
    assert "above the limit" in capfd.readouterr().err and not RunDirectory(tmp_path).has_snapshot("memory")
    assert size_after(200, tmp_path, save_replay=True) == 100
    assert size_after(300, tmp_path) == 200


class Broken(DQNBuilder):
    """Is stopped in the middle of its first update."""

    def make_loss(self, networks, environment_spec):
        def loss(parameters, batch, key):
            signal.raise_signal(signal.SIGINT)
            raise Stopped

        return loss


def test_a_run_that_could_not_save_says_so(tmp_path):
    with pytest.raises(acmekit.Interrupted, match="nothing was saved"):
        train(tiny(builder=Broken(DQNConfig(**TINY))), tmp_path, overlap=False)
    assert "to continue" not in stop_message(RunDirectory(tmp_path))
