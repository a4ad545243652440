"""On the memory engine a seed fixes everything."""

import psutil
import pytest
from helpers import TINY, tiny, train

import acmekit
from acmekit import UsageError, builders, replay
from acmekit.builders import DQNBuilder, DQNConfig, SecondTableBuilder
from acmekit.replay import declarations
from acmekit.runs import RunDirectory
from acmekit.testing import Match, Reach, Recall, Relay

TASKS = {"DQN": Match, "SAC": Reach, "R2D2": Recall, "IMPALA": Recall, "MADDPG": Relay, "wrapped": Match}


@pytest.mark.parametrize(
    "agent", ["DQN", *(pytest.param(name, marks=pytest.mark.long) for name in TASKS if name != "DQN")]
)
def test_the_same_seed_gives_the_same_bits_and_another_does_not(agent, tmp_path):
    def weights(seed, **options):
        config = {"hidden_sizes": (8,), "batch_size": 8}
        config |= {} if agent == "IMPALA" else {"min_replay_size": 16, "samples_per_insert": 4}
        if agent == "wrapped":
            builder = SecondTableBuilder(DQNBuilder(DQNConfig(**TINY)))
        else:
            builder = getattr(builders, f"{agent}Builder")(getattr(builders, f"{agent}Config")(**config))
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        result = train(acmekit.Experiment(builder, TASKS[agent], 400, seed), out, replay="memory", **options)
        assert result.learner_steps > 5 and result.replay == "memory"
        return RunDirectory(out).checkpoints.latest().contents["learner.safetensors"]

    first = weights(1, num_envs=1, eval_episodes=0)
    assert first == weights(1, num_envs=1, eval_every=150, checkpoint_every=70)
    assert agent != "DQN" or first != weights(2, num_envs=1, eval_episodes=0)


def test_a_default_run_opens_no_socket(tmp_path):
    def sockets():
        return {each.fd for each in psutil.Process().net_connections("all")}

    before, during = sockets(), []
    experiment = acmekit.Experiment(tiny().builder, Match, 200, on_evaluation=lambda row: during.append(sockets()))
    train(experiment, tmp_path, eval_every=100)
    assert len(during) == 2 and all(each <= before for each in during)


def test_table_extensions_need_reverb():
    with pytest.raises(UsageError, match="has extensions, which needs real Reverb"):
        replay.MemoryClient([declarations.Table.queue("t", 5, extensions=[object()])])
