"""What is said of replay's memory before a run, and once a table has seen its first images."""

import json

import numpy as np
import pytest
from helpers import client_of, queue, tiny, train

from acmekit import specs
from acmekit.adders import NStepAdder, SequenceAdder
from acmekit.cli import main
from acmekit.replay import ReplayBuffer
from acmekit.replay.memory import table
from acmekit.replay.sizing import Storage, item_estimate
from acmekit.replay.spec import signatures
from acmekit.system import allowance

FRAME = 84 * 84
SHARING = [Storage("memory"), Storage("reverb", is_packed=True)]


def frames_in(adder, observation, storage, **arguments):
    """The likely and the largest size of an item, in frames."""
    number = specs.Array((), np.float32)
    spec = specs.EnvironmentSpec(observation, specs.Array((4,), np.float32), number, number)
    estimate = item_estimate(signatures.as_field_specs(adder.signature(spec, **arguments)), storage)
    return [size / FRAME for size in estimate]


def screen(*shape):
    return specs.Array(shape, np.uint8)


@pytest.mark.parametrize("storage", SHARING)
@pytest.mark.parametrize(
    ("observation", "new", "total"),
    [
        (screen(4, 84, 84), 1, 4),
        (screen(84, 84, 4), 1, 4),
        (screen(84, 84, 3), 3, 3),
        (screen(4, 84, 84, 3), 3, 12),
        (screen(84, 84, 20), 20, 20),
        ({"left": screen(84, 84), "right": screen(84, 84)}, 2, 2),
    ],
)
def test_an_item_is_estimated_by_the_frames_that_are_new_in_it(observation, new, total, storage):
    assert frames_in(NStepAdder, observation, storage) == pytest.approx([new, 2 * total], rel=0.25)
    assert frames_in(SequenceAdder, observation, storage, length=30) == pytest.approx([30 * new, 30 * total], rel=0.1)
    overlapping = storage._replace(sequence_period=10)
    assert frames_in(SequenceAdder, observation, overlapping, length=30)[0] == pytest.approx(10 * new, rel=0.1)


def test_a_fields_name_does_not_make_it_a_repeat():
    signature = signatures.build({"observation": screen(84, 84), "next_observation": screen(84, 84)})
    assert item_estimate(signature, Storage("memory")).likely / FRAME == pytest.approx(2, rel=0.1)


def test_a_reverb_table_that_is_not_packed_shares_only_whole_observations():
    assert frames_in(NStepAdder, screen(4, 84, 84), Storage("reverb")) == pytest.approx([4, 8], rel=0.2)


def test_a_run_says_what_replay_will_take_and_warns_if_that_is_not_free(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(allowance, "available_memory", lambda: 1_000)
    train(tiny(steps=8), tmp_path, eval_episodes=0)
    assert "when full, replay will take about" in (tmp_path / "logs" / "run.log").read_text()
    assert capfd.readouterr().err.count("warning: when full") == 1


def test_tables_estimates_the_atari_preset_by_its_overlapping_sequences(capsys):
    pytest.importorskip("ale_py")
    assert main(["tables", "r2d2", "ALE/Pong-v5", "--json"]) == 0
    (described,) = json.loads(capsys.readouterr().out)
    assert described["bytes_when_full"] == pytest.approx(25_000 * 40 * FRAME, rel=0.1)
    assert described["bytes_without_repeats"] == pytest.approx(25_000 * 121 * 4 * FRAME, rel=0.1)


@pytest.mark.parametrize("is_stack", [False, True])
def test_a_table_warns_once_when_its_images_repeat_less_than_their_shape_suggests(is_stack, caplog, monkeypatch):
    monkeypatch.setattr(table, "_FORECAST_BYTES", 100 * FRAME)
    monkeypatch.setattr(allowance, "available_memory", lambda: 2 * 1_000 * FRAME)
    frames = np.random.default_rng(0).integers(256, size=(200, 84, 84), dtype=np.uint8)
    with ReplayBuffer(frames[:4], 1_000, engine="memory") as buffer:
        for step in range(50):
            buffer.add(frames[step if is_stack else 4 * step :][:4])
    assert len(caplog.records) == (0 if is_stack else 1)


@pytest.mark.parametrize("engine", ["memory", "served"])
def test_a_table_measures_what_it_holds_whatever_its_fields_are_called(engine):
    frames = np.random.default_rng(0).integers(256, size=(21, 84, 84), dtype=np.uint8)
    with client_of([queue("t")], engine) as client:
        client.add_batch("t", {"before": frames[:-1], "after": frames[1:]})
        client.flush()
        assert client.bytes_held("t") == pytest.approx(21 * FRAME, rel=0.05)
