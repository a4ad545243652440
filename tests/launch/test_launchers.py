import concurrent.futures
import importlib
import os
import signal
import socket

import numpy as np
import pytest
from helpers import ENGINES, TINY, TINY_FLAGS, read, rows, started, tiny, train, wait_until
from nodes import HAS_LAUNCHPAD, LAUNCHERS, errors_once_ended, not_on_3_10

from acmekit import UsageError
from acmekit.actors import Actor
from acmekit.builders import DQNBuilder, DQNConfig, IMPALABuilder, IMPALAConfig
from acmekit.launch import ray_cluster
from acmekit.replay import has_reverb
from acmekit.replay.reverb import loading
from acmekit.reports.diagnosis import diagnose
from acmekit.runs import RunDirectory
from acmekit.testing import Match, Recall

pytestmark = pytest.mark.timeout(300)
# It crawls from its 300th step until a file lets it go, so that the run cannot finish before the test is ready.
MATCH_OF_ANY_LENGTH = """
import os, time
from acmekit.testing import Match

class Held(Match):
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps > 300 and not os.path.exists(os.environ["GO"]):
            time.sleep(0.05)
        return super().step(action)

def make(length=5):
    task = Held()
    task.length = length
    return task
"""


def lockstep_dqn():
    class Telling(Actor):
        def update(self, wait=False):
            super().update()
            if self.adder and (version := self._source.counts().learner_steps) != getattr(self, "told", None):
                self.told = version
                print("version", version, "as", *self._context)

    class Builder(DQNBuilder):
        def make_actor(self, *arguments):
            return Telling(*arguments)

    apex = {"actor_priorities": True, "epsilon_per_actor": True, "variable_update_period": 8}
    return Builder(DQNConfig(**TINY, **apex, learning_rate=0.02, discount=0.0))


@pytest.mark.slow
def test_two_runs_side_by_side_reach_their_budgets_and_learn(tmp_path):
    """One is in lockstep with two actors; the other is recurrent, has an evaluator, and resumes a single run."""
    impala = IMPALABuilder(IMPALAConfig(recurrent=True, sequence_length=5, hidden_sizes=(16,), lstm_size=16))
    train(tiny(Recall, 100, impala), tmp_path / "b", num_envs=8, replay=ENGINES[0])
    with concurrent.futures.ThreadPoolExecutor() as pool:
        first = pool.submit(
            train,
            tiny(Match, 1500, lockstep_dqn()),
            tmp_path / "a",
            launcher="processes",
            num_actors=2,
            lockstep=True,
            replay=ENGINES[0],
            pack_replay=True,
        )
        options = {"launcher": LAUNCHERS[1], "resume": True, "num_envs": 8, "eval_every": 2000, "eval_episodes": 20}
        second = train(tiny(Recall, 14_000, impala), tmp_path / "b", **options)
    first = first.result()
    assert (first.status, first.launcher, first.eval_return) == ("finished", "processes", Match.best)
    assert (second.status, second.launcher) == ("finished", LAUNCHERS[1]) and second.eval_return > 0.7
    assert 1500 <= first.actor_steps < 1650 and 14_000 <= second.actor_steps < 14_100
    table = first.tables["priority_table"]
    assert table["samples"] / (table["inserts"] - 32) == pytest.approx(4, rel=0.1)
    assert len(rows(tmp_path / "b", "evaluator")) > 2 and "policy_lag" in rows(tmp_path / "b", "actors")[0]
    nodes = diagnose(RunDirectory(tmp_path / "a")).nodes
    assert all(nodes[name]["steps_per_second"] > 0 < nodes[name]["waiting_share"] for name in ("actor_0", "actor_1"))
    for index in (0, 1):
        lines = [
            line.split()
            for line in (tmp_path / f"a/logs/actor_{index}.log").read_text().splitlines()
            if "version" in line
        ]
        assert (
            set(np.diff([int(line[1]) for line in lines])) == {8}
            and len(lines) > 30
            and lines[0][3:] == [str(index), "2", "1"]
        )


@pytest.mark.slow
def test_nodes_started_by_hand_in_any_order_survive_a_requeue_of_replay(tmp_path, monkeypatch):
    monkeypatch.setenv("GO", str(tmp_path / "go"))
    out, steps = tmp_path / "run", lambda: read(tmp_path / "run", "status").get("actor_steps", 0)
    (tmp_path / "task.py").write_text(MATCH_OF_ANY_LENGTH)
    task = ["dqn", f"{tmp_path}/task.py:make"]
    learn = ["learn", *task, "--env-arg", "length=7", *TINY_FLAGS, "--out", out, "--steps", 3000, "--save-replay"]
    learn += ["--replay", ENGINES[0]]
    with (
        started("act", *task, "--run", out) as actor,
        started("serve", out) as first,
        started(*learn) as learner,
    ):
        wait_until(lambda: steps() > 100)
        actor.send_signal(signal.SIGSTOP)
        first.terminate()
        assert first.wait(60) == 143
        old_port = int(read(out, "nodes/address")["addresses"][0].rpartition(":")[2])
        with socket.create_server(("127.0.0.1", old_port)), started("serve", out) as second:  # A stranger takes it.
            (tmp_path / "go").touch()
            actor.send_signal(signal.SIGCONT)
            outputs = errors_once_ended(out, learner, actor, second)
    assert ("replay has moved" if has_reverb() else "to connect again") in outputs[0] and "restored" in outputs[2]
    assert "from step 0" not in outputs[0]
    assert {row["episode_length"] for row in rows(out, "episodes")} == {"7"}  # The actor took the learner's argument.
    assert (
        read(out, "summary")["status"] == "finished" and read(out, "summary")["tables"]["priority_table"]["size"] > 2500
    )
    with started("serve", out) as late:
        assert "already finished" in late.communicate()[1] and late.returncode == 0


@pytest.mark.slow
def test_an_actor_sends_its_last_items_before_it_reports_their_steps(tmp_path):
    test_process = os.getpid()

    def task():
        if has_reverb() and os.getpid() != test_process:  # Leaves a chunk unfinished, as its timer comes too late.
            loading.load_reverb()
            importlib.import_module("acmekit.replay.reverb.writer")._LONGEST_DELAY_SECONDS = 600
        return Match()

    result = train(
        tiny(task, 23, n_step=1), tmp_path, launcher="processes", eval_episodes=0, replay=ENGINES[0], pack_replay=True
    )
    assert result.tables["priority_table"]["inserts"] == result.actor_steps == 23


def test_an_unreachable_server_times_out_with_its_address(tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(RuntimeError, match=f"{address} did not answer within 0.5 s"):
            train(tiny(), tmp_path / "a", launcher="manual", address=address, connect_seconds=0.5)
        with pytest.raises(UsageError, match=f"no Ray cluster answers at {address}"):
            train(tiny(), tmp_path / "b", launcher="ray", ray_address=address)


@pytest.mark.skipif(HAS_LAUNCHPAD, reason="this stack has Launchpad")
def test_launchpad_on_another_python_says_how_to_get_it(tmp_path):
    with pytest.raises(UsageError, match=r"Python 3\.10.*--launcher processes"):
        train(tiny(), tmp_path, launcher="launchpad")


@not_on_3_10
def test_a_local_ray_is_refused_if_it_lacks_a_switch_that_keeps_it_off_the_network(tmp_path, monkeypatch):
    monkeypatch.setitem(ray_cluster.PRIVATE_SWITCHES, "ray._private.ray_constants.NO_SUCH_SWITCH", False)
    with pytest.raises(UsageError, match=r"(?s)has no .*NO_SUCH_SWITCH.*--ray-address"):
        train(tiny(), tmp_path, launcher="ray")
