"""Config files and --env-arg as people write them: each takes effect, or is refused with the way out."""

import functools

import gymnasium
import pytest
import yaml
from helpers import MATCH
from hypothesis import given
from hypothesis import strategies as st

from acmekit import UsageError, settings
from acmekit.cli.request import make_parser, read_request
from acmekit.config import files


def experiment_of(*flags):
    with settings.on_the_command_line():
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


def test_a_tuple_that_pyyaml_dumped_is_a_list(file):
    assert experiment_of("--config", file(yaml.dump({"hidden_sizes": (4, 5)}))).builder.config.hidden_sizes == (4, 5)


def test_a_tag_decides_the_type(file):
    found = experiment_of("--config", file("steps: !!float 1e5\nenv_arg: {a: !!str no, b: !!float 1, c: !!bool off}"))
    assert found.max_num_actor_steps == 100_000
    assert repr(dict(found.environment_factory.arguments)) == repr({"a": "no", "b": 1.0, "c": False})


WORDS = st.sampled_from(["no", "On", "~", "null", "010", "1.5", "", "<<", "a b", "true"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | WORDS
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(WORDS, inner), max_leaves=6)


@given(st.dictionaries(WORDS, VALUES, max_size=3), st.booleans())
def test_what_pyyaml_writes_is_read_back(tmp_path_factory, arguments, flow):
    text = yaml.safe_dump({"env_arg": arguments}, default_flow_style=flow, sort_keys=False)
    path = tmp_path_factory.getbasetemp() / "written.yaml"
    path.write_text(text)
    assert repr(files.read_settings(path)["env_arg"]) == repr(arguments)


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
    "env_arg: {a: !!python/name:os.getcwd ''}": ["python/name:os.getcwd", "line 1"],
    "seed: !!int one": ["'one'"],
    "overlap: !!bool maybe": ["does not suit its tag"],
    "seed: 1\nSeed: 2": ["seed is set twice"],
    "env_arg: {a: 1, a: 2}": ["a is set twice"],
    "bach_size: 1": ["Did you mean batch_size"],
    "a: &a [*a]": ["nested"],
    "- 1": ["names and values"],
    "env_arg: [1]": ["names and values"],
    "```yaml\nseed: 1\n```": ["Markdown fence"],
    "<<: 3": ["merging"],
    DOUBLING: ["aliases expand"],
}


@pytest.mark.parametrize("text", REFUSED, ids=range(len(REFUSED)))
def test_a_file_that_cannot_take_effect_is_explained(text, file, monkeypatch):
    monkeypatch.setattr(files, "MAX_SIZE", 5_000)
    with pytest.raises(UsageError) as refusal:
        experiment_of("--config", file(text))
    assert all(part in str(refusal.value) for part in REFUSED[text])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{"seed": 1, "seed": 2}', "set twice"),
        ("a.json", "[" * 100_000, "nested"),
        ("a.yaml", "[" * 100_000, "nested"),
        ("a.yaml", "env_arg: {a: " + "[" * 17 + "]" * 17 + "}", "nested"),
        ("a.toml", "#" * 300_000, "larger than the limit"),
        ("a.txt", "seed: 1", "must end in .yaml"),
    ],
    ids=range(6),
)
def test_an_ambiguous_or_oversized_file_is_refused(name, text, message, file):
    with pytest.raises(UsageError, match=message):
        experiment_of("--config", file(text, name))


AS_SAVED = {
    "a.YAML": "\r\nLearning-Rate: 1e-3 \r\nmin_replay_size:\xa02_000\r\ndueling: No\r\nhidden_sizes: [010]\r\n",
    "a.toml": "learning_rate = 1e-3\r\nmin_replay_size = 2_000\r\n\r\ndueling = false\rhidden_sizes = [10]",
    "a.json": '{"learning_rate": 1E-3, "min_replay_size": 2e3, "dueling": false, "hidden_sizes": 10}',
}


@pytest.mark.stack  # Python 3.10 has no tomllib.
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("name", AS_SAVED)
def test_files_as_people_save_them_mean_the_same(name, encoding, tmp_path):
    (tmp_path / name).write_bytes(AS_SAVED[name].encode(encoding))
    config = experiment_of("--config", tmp_path / name).builder.config
    values = (config.learning_rate, config.min_replay_size, config.dueling, config.hidden_sizes)
    assert values == (1e-3, 2000, False, (10,))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_file_in_another_encoding_is_refused(encoding, tmp_path):
    (tmp_path / "a.yaml").write_bytes("name: café\n".encode(encoding))
    with pytest.raises(UsageError, match="Save it as UTF-8"):
        experiment_of("--config", tmp_path / "a.yaml")


def test_text_in_json_and_toml_stays_text(file):
    for path in (file('{"env_arg": {"a": "no"}}', "a.json"), file('env_arg = {a = "no"}', "a.toml")):
        assert experiment_of("--config", path).environment_factory.arguments == {"a": "no"}


def test_a_setting_of_text_keeps_its_spelling(file):
    assert experiment_of("--config", file("name: 010")).options == {"name": "010"}


def test_a_call_is_imported_with_its_arguments():
    call = files.import_call("gymnasium.wrappers:TimeLimit(max_episode_steps=9, mode=rgb, on=true)", "wrapper")
    assert isinstance(call, functools.partial) and call.func is gymnasium.wrappers.TimeLimit
    assert call.keywords == {"max_episode_steps": 9, "mode": "rgb", "on": True}
