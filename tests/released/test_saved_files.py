"""The runs and buffers that a release wrote still open, evaluate and resume, with the items that they held."""

import csv
import shutil

import jax
import numpy as np
import pytest
from helpers import ENGINES, needs_reverb
from released import outputs, specimens
from released.specimens import read

from acmekit import replay

pytestmark = pytest.mark.parametrize("release", specimens.RELEASES, ids=lambda path: path.name)
RUNS = [*specimens.MEMORY_RUNS, *(pytest.param(name, marks=needs_reverb) for name in specimens.REVERB_RUNS)]


def copy_of(name, release, tmp_path):
    return shutil.copytree(specimens.folder_of(name, release) / name, tmp_path / name)


def episodes_of(run):
    return list(csv.DictReader((run / "metrics" / "episodes.csv").read_text().splitlines()))


@pytest.mark.parametrize("name", RUNS)
def test_a_run_gives_its_recorded_actions_and_scores(name, release, tmp_path):
    recorded = read(specimens.folder_of(name, release) / f"{name}.behaviour.json")
    current = specimens.behaviour(copy_of(name, release, tmp_path))
    np.testing.assert_allclose(current["actions"], recorded["actions"], atol=1e-4)
    for command in ("eval", "eval --best"):
        assert {key: current[command][key] for key in recorded[command]} == pytest.approx(recorded[command], abs=1e-4)


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_with_its_settings_counts_and_saved_items(name, release, tmp_path):
    run = copy_of(name, release, tmp_path)
    config, before, episodes = read(run / "config.json"), read(run / "summary.json"), episodes_of(run)
    outputs.printed("status", run)
    outputs.printed("resume", run, "--steps", before["actor_steps"] + 160)

    after = read(run / "summary.json")
    assert (after["status"], after["launcher"], after["replay"]) == ("finished", before["launcher"], before["replay"])
    assert after["actor_steps"] >= before["actor_steps"] + 160
    assert after["learner_steps"] > before["learner_steps"] > 0
    assert read(run / "config.json")["builder"]["config"].items() >= config["builder"]["config"].items()
    assert episodes_of(run)[: len(episodes)] == episodes

    logs = "".join(path.read_text() for path in run.glob("logs/*.log"))
    assert f"resuming at step {before['actor_steps']}, after {before['learner_steps']} updates" in logs
    if config["options"]["save_replay"]:
        old, new = before["tables"]["priority_table"], after["tables"]["priority_table"]
        assert f"restored {old['size']} items" in logs
        assert new["size"] == new["inserts"] > old["inserts"] == old["size"]
        assert new["samples"] > old["samples"]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_buffer_has_its_settings_items_and_priorities_and_takes_more(engine, release, tmp_path):
    folder = release / ("memory" if engine == "memory" else specimens.reverb_folder())
    with replay.ReplayBuffer.load(shutil.copytree(folder / "buffer", tmp_path / "buffer")) as buffer:
        info = buffer.info()
        assert (buffer.engine, buffer.name, len(buffer)) == (engine, "steps", 12)
        assert (info.sampler, info.max_size, info.min_size) == ("Prioritized(0.5)", 50, 4)

        sample = buffer.sample(1000)
        drawn = sample.data["action"]
        assert set(drawn) == set(range(12))
        expected = jax.tree.map(lambda leaf: leaf[drawn], specimens.BUFFER_ITEMS)
        jax.tree.map(lambda *leaves: np.testing.assert_array_equal(*leaves, strict=True), sample.data, expected)
        weights = np.sqrt(specimens.BUFFER_PRIORITIES)
        np.testing.assert_allclose(sample.info.probability, weights[drawn] / weights.sum(), rtol=1e-6)

        buffer.add(jax.tree.map(lambda leaf: leaf[0], specimens.BUFFER_ITEMS))
        assert len(buffer) == 13
        assert buffer.sample(1000).info.priority.max() == specimens.HIGHEST_PRIORITY
