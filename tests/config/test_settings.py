"""Flags and keywords: a wrong one is named in the words that the user wrote it in."""

import dataclasses

import pytest
from helpers import MATCH, tiny

import acmekit
from acmekit import UsageError
from acmekit.builders import DQNConfig
from acmekit.cli import main
from acmekit.cli.request import make_parser, read_request


@pytest.mark.parametrize("flags", ["--no-dueling", "--dueling false", "--dueling=No", "--dueling 0", "--no_dueling"])
def test_a_switch_is_turned_off_however_that_is_spelled(flags):
    request = read_request(make_parser("train"), ["dqn", MATCH, *flags.split(), "--overlap", "yes", "--name=a_b=1"])
    assert not request.experiment.builder.config.dueling and request.options == {"overlap": True, "name": "a_b=1"}


def test_help_shows_what_a_flag_takes(capsys):
    assert main(["train", "dqn", "--help"]) == 0
    shown = capsys.readouterr().out
    for flag in ("--init-from DIR", "--log-info NAME [NAME ...]", "--hidden-sizes N [N ...]", "--discount X"):
        assert flag in shown


@pytest.mark.parametrize(
    ("agent", "flag", "ours"),
    [
        ("dqn", "--learning-starts", "--min-replay-size"),
        ("sac", "--total_timesteps", "--steps"),
        ("impala", "--ent-coef", "--entropy-cost"),
    ],
)
def test_another_librarys_flag_is_told_this_agents(agent, flag, ours, capsys):
    assert main(["train", agent, MATCH, flag, "1"]) == 2 and f"Did you mean {ours}?" in capsys.readouterr().err


def test_python_gets_advice_for_python(tmp_path):
    with pytest.raises(TypeError, match=r"Did you mean discount\?"):
        DQNConfig(gamma=0.9)
    with pytest.raises(UsageError, match=r"Change batch_size\."):
        DQNConfig(batch_size=0)
    with pytest.raises(UsageError, match=r"Change max_num_actor_steps\."):
        tiny(steps=0)
    with pytest.raises(UsageError, match=r"The keywords are .*num_envs") as refusal:
        acmekit.run(tiny(), tmp_path, colour="red")
    assert "--" not in str(refusal.value)
    with pytest.raises(UsageError, match="An Experiment holds max_num_actor_steps"):
        acmekit.run(tiny(), tmp_path, total_timesteps=5)
    with pytest.raises(TypeError, match=r"Did you mean max_num_actor_steps\?"):
        dataclasses.replace(tiny(), steps=5)


@pytest.mark.parametrize(
    ("agent", "task", "names"),
    [
        ("dqn", MATCH, ["epsilon-decay-steps", "target-update-period", "importance-sampling-anneal-updates"]),
        pytest.param("maddpg", "acmekit.testing:Relay", ["exploration-decay-steps"], marks=pytest.mark.long),
    ],
)
def test_schedules_longer_than_32_bits_work(agent, task, names, tmp_path):
    flags = [f"--{name}=3e10" for name in names]
    flags += ["--hidden-sizes=8", "--min-replay-size=2000", "--replay=memory", "--eval-episodes=0", "--steps=16"]
    assert main(["train", agent, task, *flags, "--out", str(tmp_path)]) == 0
