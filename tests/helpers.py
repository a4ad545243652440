"""What several test modules use."""

import base64
import contextlib
import hashlib
import json
import subprocess
import sys
import time
from pathlib import Path

import acme
import gymnasium
import jax
import numpy as np
import pytest

import acmekit
from acmekit import replay
from acmekit.builders import DQNBuilder, DQNConfig
from acmekit.envs import adapt
from acmekit.replay.served.client import ServedClient
from acmekit.replay.served.link import Endpoint
from acmekit.replay.served.server import MemoryServer
from acmekit.runs.metrics import read_rows
from acmekit.testing import Match
from acmekit.types import Parameters

TINY = {
    "hidden_sizes": (16,),
    "batch_size": 16,
    "num_sgd_steps_per_step": 2,
    "min_replay_size": 32,
    "samples_per_insert": 4,
}
TINY_FLAGS = [
    "--hidden-sizes",
    "16",
    "--batch-size",
    "16",
    "--num-sgd-steps-per-step",
    "2",
    "--min-replay-size",
    "32",
    "--samples-per-insert",
    "4",
]
ENGINES = ["reverb", "memory"] if replay.has_reverb() else ["memory"]
# Each way in which tables are run. The memory engine is served over a network, or beside the learner in its process.
SERVERS = [*ENGINES[:-1], "served", "beside"]
CLIENTS = [*ENGINES, "served", "beside"]
needs_reverb = pytest.mark.skipif(not replay.has_reverb(), reason="this stack has no Reverb")
forks = pytest.mark.skipif(replay.has_reverb(), reason="a fork may hang once Reverb has started its threads")
EXPERIMENTS = Path(__file__).parents[1] / "experiments"
FIXTURES = Path(__file__).parent / "fixtures" / "format-1"
MATCH = "acmekit.testing:Match"


def tiny(environment=Match, steps=200, builder=None, **config):
    """An experiment that compiles quickly, and to the same programs in every test."""
    return acmekit.Experiment(builder or DQNBuilder(DQNConfig(**TINY | config)), environment, steps)


def train(experiment, out, **options):
    return acmekit.run(experiment, out, **{"eval_every": 0, "eval_episodes": 2} | options)


def install(folder, name, source):
    """Writes a file and its line in a RECORD, as `pip install --target` does."""
    (folder / "library-1.0.dist-info").mkdir(parents=True)
    (folder / name).write_text(source)
    digest = base64.urlsafe_b64encode(hashlib.sha256(source.encode()).digest()).decode().rstrip("=")
    (folder / "library-1.0.dist-info/RECORD").write_text(f"{name},sha256={digest},{len(source)}\r\n")


def rows(out, label):
    return read_rows(Path(out) / "metrics" / f"{label}.csv")


def filled_cells(rows):
    """Rows of metrics without their empty cells, which a column that is added later leaves in them."""
    return [{name: value for name, value in row.items() if value} for row in rows]


def read(out, name):
    path = Path(out) / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def spec_of(environment):
    return acme.make_environment_spec(adapt(environment))


def queue(name="priority_table", signature=None):
    return replay.Table.queue(name, 100_000, signature=signature)


@contextlib.contextmanager
def client_of(tables, engine=ENGINES[0], folder=None, compress=False):
    """With a folder, it saves its snapshots there, and starts from them."""
    if engine == "reverb":
        with replay.Server(tables, snapshots=folder) as server:
            yield server.client()
        return
    own = replay.MemoryClient(tables, snapshot=folder and folder / "memory.zip", compress=compress)
    if engine == "memory":
        yield own
        return
    with MemoryServer(own) as server, contextlib.closing(ServedClient(Endpoint(server.endpoint.address))) as client:
        yield server.client() if engine == "beside" else client


def drain(client, table="priority_table"):
    """Every item of a queue, as one batch."""
    client.flush()
    return next(client.dataset(table, client.tables()[table].size)).data


def parameters_of(builder, spec, seed=0):
    """Networks, and weights whose targets differ from the online ones and whose outputs are not near zero."""
    networks, random = builder.make_networks(spec), np.random.default_rng(seed)
    parts = builder.make_parts(jax.random.PRNGKey(seed), networks, spec)

    def shaken(keep):
        chosen = {name: part.params for name, part in parts.items() if keep(part)}
        return jax.tree.map(lambda leaf: np.float32(leaf + 0.2 * random.normal(size=np.shape(leaf))), chosen)

    kinds = (lambda part: part.optimizer, lambda part: part.target_period, lambda part: not part.optimizer)
    return networks, Parameters(*map(shaken, kinds), np.uint32(0))


class Weights:
    def __init__(self, parameters):
        self._weights = parameters.online | parameters.statistics

    def get_variables(self, names):
        return [self._weights]


def collect(builder, environment, networks, parameters, episodes=3):
    """The items that a builder's actor and adder write, through replay and the builder's own signature."""
    environment = adapt(environment, seed=0)
    spec = acme.make_environment_spec(environment)
    policy = builder.make_policy(networks, spec)
    signature = builder.make_replay_tables(spec, policy)[0].info.signature
    with client_of([queue(signature=signature)]) as client:
        adder = builder.make_adder(client, spec, policy)
        actor = builder.make_actor(jax.random.PRNGKey(0), policy, spec, Weights(parameters), adder)
        for _ in range(episodes):
            acme.EnvironmentLoop(environment, actor, logger=acme.utils.loggers.NoOpLogger()).run_episode()
        return drain(client)


class Sampled(gymnasium.Env):
    """Observes samples of any space, insists on actions from another, and ends after `length` steps."""

    def __init__(self, observation_space, action_space, length=3, truncates=False):
        self.observation_space, self.action_space = observation_space, action_space
        self._length, self._truncates = length, truncates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self._time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self._time += 1
        is_last, reward = self._time == self._length, self.np_random.normal()
        info = {"is_success": True, "=cmd": 2, "text": "ignored"}
        return (
            self.observation_space.sample(),
            reward,
            is_last and not self._truncates,
            is_last and self._truncates,
            info,
        )


@contextlib.contextmanager
def started(*arguments, prefix=(), program=("-m", "acmekit"), **options):
    """The command as a process of its own, which does not outlive the block."""
    command = [*prefix, sys.executable, *program, *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value
