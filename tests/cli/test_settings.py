"""Settings as people write them: each takes effect, or is refused with the way out."""

import dataclasses

import pytest
import yaml
from helpers import MATCH, tiny
from hypothesis import given
from hypothesis import strategies as st

import acmekit
from acmekit import UsageError
from acmekit.builders import DQNConfig
from acmekit.cli import main
from acmekit.cli.layering import make_parser, read_request
from acmekit.config_files import reading


def experiment_of(*flags):
    return read_request(make_parser("train"), ["dqn", MATCH, *map(str, flags)]).experiment


@pytest.fixture
def file(tmp_path):
    def write(text, name="settings.yaml"):
        (tmp_path / name).write_text(text)
        return str(tmp_path / name)

    return write


SPELLINGS = {"no": False, "Off": False, "YES": True, "on": True, "~": None, "'no'": "no", '"~"': "~", "nord": "nord"}
SPELLINGS |= {"[no, 'no']": [False, "no"], "{a: off}": {"a": False}, "-.inf": -float("inf"), "0x10": 16}


def test_an_environments_argument_is_what_yaml_says_in_a_file_and_in_a_flag(file):
    for text, value in SPELLINGS.items():
        for flags in (["--config", file(f"env_arg:\n  x: {text}")], ["--env-arg", f"x={text}"]):
            assert repr(experiment_of(*flags).environment_factory.arguments["x"]) == repr(value), flags


def test_a_section_of_arguments_may_be_null(file):
    assert experiment_of("--config", file("env_arg: ~")).environment_factory.arguments == {}


def test_a_key_that_yaml_calls_a_number_needs_quotes(file):
    found = experiment_of("--config", file("env_arg: {rewards: {'1': 2}}"))
    assert found.environment_factory.arguments == {"rewards": {"1": 2}}
    for flags in (["--config", file("env_arg: {rewards: {1: 2}}")], ["--env-arg", "rewards={1: 2}"]):
        with pytest.raises(UsageError, match="Put it in quotes"):
            experiment_of(*flags)


def test_a_tag_decides_the_type(file):
    found = experiment_of("--config", file("steps: !!float 1e5\nenv_arg: {a: !!str no, b: !!float 1, c: !!bool off}"))
    assert found.max_num_actor_steps == 100_000
    assert repr(dict(found.environment_factory.arguments)) == repr({"a": "no", "b": 1.0, "c": False})


WORDS = st.sampled_from(["no", "On", "~", "null", "010", "1.5", "", "<<", "a b", "true"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | WORDS
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(WORDS, inner), max_leaves=6)


@given(st.dictionaries(WORDS, VALUES, max_size=3), st.booleans())
def test_what_pyyaml_writes_is_read_back(arguments, flow):
    text = yaml.safe_dump(arguments, default_flow_style=flow, sort_keys=False)
    assert repr(reading.guess_type(reading.parse_yaml(text))) == repr(arguments)


def test_merge_keys_merge_and_a_section_that_only_holds_an_anchor_is_left_out(file):
    text = """
small: &small {batch_size: 8, discount: 0.5}
ice: &ice {is_slippery: no, size: 4}
<<: [*small, {discount: 0.1, n_step: 7}]
batch_size: 9
env_arg: {size: 8, <<: *ice}
"""
    found = experiment_of("--config", file(text))
    config = found.builder.config
    assert (config.batch_size, config.discount, config.n_step) == (9, 0.5, 7)
    assert found.environment_factory.arguments == {"is_slippery": False, "size": 8}


DOUBLING = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40))
ZOO = "atari: &atari\n  gamma: 0.9\nCartPole-v1:\n  <<: *atari\n  n_timesteps: !!float 5e4"
REFUSED = {
    "n_timesteps: 5": ["Did you mean steps?"],
    "learning_starts: 5": ["Did you mean min_replay_size?"],
    "gamma: 1\nlr: 1\nbuffer_size: 1": ["mean discount?", "mean learning_rate?", "mean max_replay_size?"],
    "num_steps: 1\nreplay_buffer_size: 1": ["mean steps?", "mean max_replay_size?"],
    "env_kwargs: {a: 1}": ["under env_arg"],
    "policy: MlpPolicy": ["leave it out"],
    ZOO: ["sections (CartPole-v1)", "top level"],
    "unused: &unused {batch_size: 8}": ["sections (unused)"],
    "env_arg: {a: !!python/name:os.getcwd ''}": ["line 1 is not supported"],
    "seed: !!int one": ["is no !!int"],
    "<<: 3": ["merging"],
    DOUBLING: ["aliases expand"],
}


@pytest.mark.parametrize("text", REFUSED, ids=range(len(REFUSED)))
def test_a_file_that_cannot_take_effect_is_explained(text, file, capsys, monkeypatch):
    monkeypatch.setattr(reading, "MAX_BYTES", 5_000)
    assert main(["tables", "dqn", MATCH, "--config", file(text)]) == 2
    error = capsys.readouterr().err
    assert all(part in error for part in REFUSED[text]), error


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
        ("maddpg", "acmekit.testing:Relay", ["exploration-decay-steps"]),
    ],
)
def test_schedules_longer_than_32_bits_work(agent, task, names, tmp_path):
    flags = [f"--{name}=3e10" for name in names]
    flags += ["--hidden-sizes=8", "--min-replay-size=2000", "--replay=memory", "--eval-episodes=0", "--steps=16"]
    assert main(["train", agent, task, *flags, "--out", str(tmp_path)]) == 0
