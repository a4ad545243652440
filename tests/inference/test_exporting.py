"""An exported policy needs nothing but JAX."""

import json
import subprocess
import sys

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from helpers import FIXTURES, read, tiny, train

import acmekit
from acmekit.cli import main
from acmekit.testing import Match

PLAYER = """
import json, sys
sys.modules.update(acmekit=None, haiku=None, acme=None)
import jax.export, numpy as np
for path, observations in json.load(sys.stdin):
    policy = jax.export.deserialize(bytearray(open(path, "rb").read()))
    state, actions = np.zeros(policy.in_avals[-1].shape, np.float32), []
    for observation in observations:
        observation = jax.tree.map(np.asarray, observation, is_leaf=lambda node: isinstance(node, list))
        action, state = policy.call(observation, np.float32("nan"), state)
        actions += [np.ravel(leaf).item() for leaf in jax.tree.leaves(action)]
    print(json.dumps(actions))
"""


def shifted():
    """A task whose observations start at 7, and whose actions at -2."""
    task = gymnasium.wrappers.TransformObservation(Match(), lambda seen: seen + 7, spaces.Discrete(4, start=7))
    return gymnasium.wrappers.TransformAction(task, lambda action: action + 2, spaces.Discrete(4, start=-2))


@pytest.mark.stack
def test_an_exported_policy_gives_the_same_actions_with_jax_alone(tmp_path):
    train(tiny(shifted, 100), tmp_path / "shifted")
    cases = {FIXTURES / agent: recorded for agent, recorded in read(FIXTURES, "actions").items()}
    policy, observations = acmekit.load_policy(tmp_path / "shifted"), [7, 8, 9, 10]
    cases[tmp_path / "shifted"] = {"observations": observations, "actions": list(map(policy, observations))}
    assert set(cases[tmp_path / "shifted"]["actions"]) <= {-2, -1, 0, 1}
    for run in cases:
        assert main(["export", str(run), "--out", f"{tmp_path / run.name}.jax"]) == 0
    request = json.dumps([(f"{tmp_path / run.name}.jax", case["observations"]) for run, case in cases.items()])
    done = subprocess.run([sys.executable, "-c", PLAYER], input=request, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for line, case in zip(done.stdout.splitlines(), cases.values(), strict=True):
        np.testing.assert_allclose(json.loads(line), case["actions"], atol=1e-4)


def test_export_says_which_jax_loads_the_file(tmp_path, capsys):
    assert main(["export", str(FIXTURES / "dqn"), "--out", str(tmp_path / "policy.jax")]) == 0
    assert f"loads in JAX {jax.__version__}" in capsys.readouterr().out
