"""The tiny runs and buffers that each release leaves in tests/fixtures, and how they are made and observed."""

import json
from importlib import metadata
from pathlib import Path

import jax
import numpy as np
import pytest
from released.outputs import TASKS, printed

import acmekit
from acmekit import replay, testing
from acmekit.data import DataSet

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASES = sorted(FIXTURES.glob("release-*"))

_RUN = "--steps 200 --hidden-sizes 8 --batch-size 8 --learning-rate 0.02 --eval-every 100 --eval-episodes 2"
_OFF_POLICY = "--min-replay-size 16 --samples-per-insert 4 --num-sgd-steps-per-step 2"
# The agent and the flags of each run, by the engine that it needs.
MEMORY_RUNS = {
    "dqn": f"dqn {_OFF_POLICY} --replay memory --save-replay",
    "impala": "impala --recurrent --lstm-size 4 --sequence-length 5 --num-envs 4 --replay memory",
    "maddpg": f"maddpg {_OFF_POLICY} --replay memory",
    "r2d2": f"r2d2 {_OFF_POLICY} --lstm-size 4 --burn-in-length 1 --trace-length 4 --replay memory --save-replay",
    "sac": f"sac {_OFF_POLICY} --replay memory",
}
REVERB_RUNS = {
    "lockstep": f"dqn {_OFF_POLICY} --replay reverb --save-replay --launcher processes --lockstep",
    "packed": f"dqn {_OFF_POLICY} --replay reverb --save-replay --pack-replay",
}

BUFFER_ITEMS = {
    "observation": {"position": np.arange(24, dtype=np.float32).reshape(12, 2) / 4},
    "action": np.arange(12, dtype=np.int32),
    "last": np.arange(12) % 3 == 2,
}
BUFFER_PRIORITIES = 1.0 + np.arange(12)
HIGHEST_PRIORITY = 20.0


def recorded(name):
    """The file or folder of this name in each release that has one, as a test's parameters."""
    return [pytest.param(release / name, id=release.name) for release in RELEASES if (release / name).exists()]


def runs_to_test(*names):
    """These runs as a test's parameters. DQN's stands for the others under `make test`."""
    needs_reverb = pytest.mark.skipif(not replay.has_reverb(), reason="this stack has no Reverb")
    marks = {"dqn": []} | dict.fromkeys(REVERB_RUNS, (pytest.mark.long, pytest.mark.stack, needs_reverb))
    return [pytest.param(name, marks=marks.get(name, pytest.mark.long)) for name in names]


def reverb_folder():
    """The folder for what the installed Reverb writes, such as `reverb-0.14`."""
    return "reverb-" + metadata.version("dm-reverb").rpartition(".")[0]


def folder_of(name, release):
    """The folder that holds a release's run of this name, for this stack."""
    return release / ("memory" if name in MEMORY_RUNS else reverb_folder())


def read(path):
    return json.loads(path.read_text())


def arguments(name):
    """The agent, the task and the flags of one of `MEMORY_RUNS` or `REVERB_RUNS`."""
    agent, *flags = (MEMORY_RUNS | REVERB_RUNS)[name].split()
    return [agent, TASKS[agent], *_RUN.split(), *flags]


def train(name, out):
    """Makes one of those runs through the command line."""
    printed("train", *arguments(name), "--no-progress", "--out", out)


def behaviour(run):
    """The actions of a run's policy in four seeded episodes, and the results of `acmekit eval`."""
    task_name = read(run / "config.json")["environment"]["name"].partition(":")[2]
    task, policy = getattr(testing, task_name)(), acmekit.load_policy(run)
    actions = []
    for seed in range(4):
        policy.reset()
        observation, _ = task.reset(seed=seed)
        is_over = False
        while not is_over:
            action = policy(observation)
            actions += [round(np.ravel(leaf).item(), 6) for leaf in jax.tree.leaves(action)]
            observation, _, terminated, _, _ = task.step(action)
            is_over = any(jax.tree.leaves(terminated))
    return {
        "actions": actions,
        "eval": json.loads(printed("eval", run, "--json")),
        "eval --best": json.loads(printed("eval", run, "--json", "--best")),
    }


def save_buffer(engine, path):
    """Saves a prioritised buffer of `BUFFER_ITEMS`, one of which once had `HIGHEST_PRIORITY`."""
    example = jax.tree.map(lambda leaf: leaf[0], BUFFER_ITEMS)
    with replay.ReplayBuffer(example, 50, priority_exponent=0.5, min_size=4, name="steps", engine=engine) as buffer:
        buffer.add_batch(BUFFER_ITEMS, BUFFER_PRIORITIES)
        sample = buffer.sample(1)
        buffer.update_priorities(sample.info.key, [HIGHEST_PRIORITY])
        buffer.update_priorities(sample.info.key, BUFFER_PRIORITIES[sample.data["action"]])
        buffer.save(path)


def record_data_set(release):
    """Writes three episodes of the release's SAC run as a data set, and their arrays as JSON."""
    printed("record", release / "memory/sac", "--episodes", 3, "--out", release / "data-set")
    (release / "data-set.json").write_text(json.dumps(episodes_in(release / "data-set")) + "\n")


def episodes_in(data_set):
    spec = acmekit.make_environment(TASKS["sac"]).spaces.environment_spec()
    return [[leaf.tolist() for leaf in jax.tree.leaves(episode)] for episode in DataSet(data_set).episodes(spec)]
