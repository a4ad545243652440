"""Every release must open the run directories in tests/fixtures. Python 3.11 wrote them; never rewrite them."""

import shutil

import jax
import numpy as np
import pytest
from helpers import FIXTURES, read, rows

import acmekit
from acmekit.cli import main


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["dqn", "r2d2", "sac", "impala", "maddpg"])
def test_a_run_of_format_1_gives_its_actions_resumes_and_is_reported(agent, tmp_path):
    out, recorded = shutil.copytree(FIXTURES / agent, tmp_path / "déplacé à côté"), read(FIXTURES, "actions")[agent]
    policy = acmekit.load_policy(out)
    actions = [np.ravel(leaf).item() for seen in recorded["observations"] for leaf in jax.tree.leaves(policy(seen))]
    np.testing.assert_allclose(actions, recorded["actions"], atol=1e-4)

    before, episodes = read(out, "summary"), rows(out, "episodes")
    assert main(["status", str(out)]) == main(["resume", str(out), "--steps", str(before["actor_steps"] + 300)]) == 0
    assert read(out, "summary")["learner_steps"] > before["learner_steps"]
    assert rows(out, "episodes")[: len(episodes)] == episodes
    assert agent != "impala" or read(out, "config")["builder"]["config"]["adam_momentum_decay"] == 0.9
    assert agent != "dqn" or main(["report", str(FIXTURES), "--out", str(tmp_path / "report.html")]) == 0
