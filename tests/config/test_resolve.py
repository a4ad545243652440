"""What a run's settings come to, from the command line and from Python."""

import dataclasses
import functools
import shutil

import gymnasium
import pytest
from helpers import FIXTURES, MATCH, needs_reverb, tiny, train

from acmekit import Experiment, UsageError
from acmekit.builders import DQNBuilder, DQNConfig, SACBuilder, WrapperBuilder
from acmekit.cli import main
from acmekit.cli.commands.train import read_training_request
from acmekit.cli.request import make_parser, read_request
from acmekit.config import recording
from acmekit.envs import NamedEnvironment
from acmekit.networks import make_dqn_networks
from acmekit.replay import has_reverb
from acmekit.runs import RunDirectory
from acmekit.testing import Corridor, Match
from acmekit.training.environments import probe_spaces

LIMIT = "gymnasium.wrappers:TimeLimit(max_episode_steps=9)"


def recorded(experiment, out, **options):
    """The record that a launch in `out` would have. It leaves a new run's there, and trains nothing."""
    directory = RunDirectory(out)
    saved = directory if directory.holds_run() else None
    experiment, options = experiment.resolve(saved, options)
    record = recording.describe(experiment, options, probe_spaces(experiment), directory)
    if not saved:
        directory.write("config", record.to_json())
    return record


def request(*arguments):
    return read_request(make_parser("train"), list(map(str, arguments)))


def cartpole(**keywords):
    return Experiment.from_preset("dqn", "CartPole-v1", **keywords)


def decay(config):
    return config.builder.config["learning_rate_decay_updates"]


def narrow(spec):
    return make_dqn_networks(spec, (4,))


def test_later_layers_win(tmp_path):
    (path := tmp_path / "a.yaml").write_text("steps: 7\nbatch_size: 5\nenv_arg: {a: 1e-3, b: '2', c: [1, true]}")
    flags = ["--config", path, "--batch_size=9", "--dueling", "False", "--env-arg", "d=x=y"]
    found = request("dqn", "CartPole-v1", *flags)
    experiment = found.experiment
    assert (found.options["num_envs"], experiment.max_num_actor_steps) == (8, 7)
    assert (experiment.builder.config.batch_size, experiment.builder.config.dueling) == (9, False)
    assert experiment.environment_factory.arguments == {"a": 1e-3, "b": "2", "c": [1, True], "d": "x=y"}
    assert not request("dqn", "CartPole-v1", "--no-preset").options


def test_keywords_give_the_run_that_flags_do(tmp_path):
    (tmp_path / "s.yaml").write_text("n_step: 2\nbatch_size: 8\neval_episodes: 3\n")
    limit = "gymnasium.wrappers:TimeLimit(max_episode_steps=9)"
    flags = ["dqn", "CartPole", "--config", f"{tmp_path}/s.yaml", "--steps=4e3", "--seed=1", "--batch-size=32"]
    flags += ["--eval-every=7", "--env-arg", "sutton_barto_reward=true", "--wrapper", limit]
    experiment = Experiment.from_preset(
        "dqn",
        "CartPole",
        config=tmp_path / "s.yaml",
        steps=4000,
        seed=1,
        batch_size=32,
        eval_every=7,
        env_arg={"sutton_barto_reward": True},
        wrapper=functools.partial(gymnasium.wrappers.TimeLimit, max_episode_steps=9),
    )
    by_flags = recorded(request(*flags).experiment, tmp_path / "flags")
    assert by_flags == recorded(experiment, tmp_path / "keywords")
    assert (by_flags.options.num_envs, decay(by_flags)) == (8, 4_000)


def test_the_options_of_run_replace_those_of_the_experiment():
    experiment = cartpole(eval_every=7, eval_episodes=3)
    _, options = experiment.resolve(None, {"eval_every": 9})
    assert (options.eval_every, options.eval_episodes, options.num_envs) == (9, 3, 8)
    _, options = dataclasses.replace(experiment, options={}).resolve(None, {})
    assert options.eval_episodes == 10


def test_a_presets_options_do_not_replace_those_of_a_resumed_run(tmp_path):
    experiment = cartpole(eval_episodes=4)
    recorded(experiment, tmp_path, num_envs=2, eval_episodes=1)
    options = recorded(experiment, tmp_path).options
    assert (options.num_envs, options.eval_episodes) == (2, 4)


def test_a_resumed_run_keeps_the_options_that_are_not_given_but_for_those_of_one_launch(tmp_path):
    saved = recorded(tiny(), tmp_path, num_envs=2, save_replay=True, max_hours=5, eval_every=7).options
    assert recorded(tiny(), tmp_path, eval_every=9).options == dataclasses.replace(saved, eval_every=9, max_hours=None)


def test_a_run_of_nodes_started_by_hand_goes_on_in_one_process_unless_told_otherwise(tmp_path):
    recorded(tiny(), tmp_path, launcher="manual", num_actors=8, address="host:1")
    options = recorded(tiny(), tmp_path).options
    assert (options.launcher, options.num_actors, options.address) == ("single", 1, None)
    options = recorded(tiny(), tmp_path, launcher="manual").options
    assert (options.num_actors, options.address) == (8, "host:1")


def test_a_resumed_run_keeps_its_launcher_and_under_another_its_engine(tmp_path):
    recorded(tiny(), tmp_path, launcher="processes", num_actors=8)
    for given in ({}, {"replay": "memory"}):
        options = recorded(tiny(), tmp_path, **given).options
        assert (options.launcher, options.num_actors) == ("processes", 8)
    for launcher in ("single", "ray", "manual", "launchpad"):
        assert recorded(tiny(), tmp_path, launcher=launcher).options.replay == "memory"


def test_a_run_on_reverb_stays_there_if_it_is_installed_and_otherwise_goes_on_in_one_process(tmp_path):
    content = recorded(tiny(), tmp_path, launcher="processes", num_actors=2).to_json()
    content["options"]["replay"] = "reverb"
    RunDirectory(tmp_path).write("config", content)
    options = recorded(tiny(), tmp_path).options
    expected = ("reverb", "processes", 2) if has_reverb() else ("memory", "single", 1)
    assert (options.replay, options.launcher, options.num_actors) == expected


@needs_reverb
def test_a_wrapper_that_is_put_into_an_experiment_chooses_the_engine():
    class OnReverb(WrapperBuilder):
        needs_reverb = True

    experiment = cartpole()
    experiment = dataclasses.replace(experiment, builder=OnReverb(experiment.builder))
    assert experiment.resolve(None, {})[1].replay == "reverb"
    with pytest.raises(UsageError, match="cannot run on the memory engine"):
        experiment.resolve(None, {"replay": "memory"})


def test_an_experiment_that_was_put_together_by_hand_inherits_only_options(tmp_path):
    recorded(cartpole(seed=3, wrapper=LIMIT, eval_every=7), tmp_path)
    builder = DQNBuilder()
    experiment = Experiment(builder, NamedEnvironment("CartPole-v1"))
    record = recorded(experiment, tmp_path)
    assert (record.seed, record.wrappers, decay(record), record.options.eval_every) == (0, [], None, 7)
    assert experiment.resolve(RunDirectory(tmp_path), {})[0].builder is builder


def test_a_run_is_not_resumed_as_another_agent(tmp_path):
    run = shutil.copytree(FIXTURES / "dqn", tmp_path / "run")
    with pytest.raises(UsageError, match="holds a run of DQNBuilder, not of SACBuilder"):
        recorded(Experiment(SACBuilder(), Match), run)
    with pytest.raises(UsageError, match="holds a run of DQNBuilder, not of SACBuilder"):
        read_training_request(make_parser("train"), ["sac", MATCH, "--out", str(run), "--resume"])


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (("dqm", MATCH), {}, "Did you mean dqn"),
        ((DQNBuilder(), MATCH), {}, "a builder's class"),
        (("dqn", Match()), {}, "a function that builds one"),
        (("dqn", MATCH), {"learnig_rate": 1}, "Did you mean learning_rate"),
        (("dqn", MATCH), {"gamma": 1}, "Did you mean discount"),
        (("dqn", Match), {"env_arg": {"wind": 1}}, "does not take wind"),
        (("dqn", MATCH), {"callbacks": [lambda: None]}, "function of one argument"),
        (("dqn", MATCH), {"wrapper": 3}, "must be a function"),
    ],
)
def test_a_wrong_argument_of_from_preset_is_named(arguments, keywords, message):
    with pytest.raises(UsageError, match=message):
        Experiment.from_preset(*arguments, **keywords)


def test_resuming_from_python_keeps_all_that_is_not_given(tmp_path):
    task = {"env_arg": {"sutton_barto_reward": True}, "wrapper": LIMIT, "network": narrow}
    evaluation = NamedEnvironment("CartPole-v1")
    first = cartpole(steps=2000, seed=3, learning_rate=0.5, discount=0.7, eval_environment_factory=evaluation, **task)
    before = recorded(first, tmp_path)
    assert before.preset == "dqn CartPole-v1" and decay(before) == 1000
    same = recorded(cartpole(), tmp_path)
    assert dataclasses.replace(same, given=before.given) == before

    longer = recorded(cartpole(steps=6000, discount=0.99), tmp_path)
    changed = {"learning_rate_decay_updates": 3000, "epsilon_decay_steps": 1200, "discount": 0.99}
    assert longer.builder.config == before.builder.config | changed
    assert (longer.seed, longer.environment, longer.wrappers) == (3, before.environment, before.wrappers)
    assert recorded(cartpole(wrapper=[], seed=0), tmp_path).wrappers == []


def test_the_arguments_of_a_factory_are_kept_too(tmp_path):
    before = recorded(Experiment.from_preset("dqn", Corridor, env_arg={"length": 3}), tmp_path)
    assert recorded(Experiment.from_preset("dqn", Corridor), tmp_path).environment == before.environment


def test_what_is_replaced_in_an_experiment_counts_as_given(tmp_path):
    recorded(cartpole(seed=3, learning_rate=0.5, n_step=2), tmp_path)
    experiment = cartpole()
    builder = DQNBuilder(dataclasses.replace(experiment.builder.config, n_step=4))
    config = recorded(dataclasses.replace(experiment, builder=builder, max_num_actor_steps=100_000), tmp_path)
    settings = config.builder.config
    assert (config.seed, settings["learning_rate"], settings["n_step"], decay(config)) == (3, 0.5, 4, 50_000)

    wrapped = dataclasses.replace(experiment, builder=WrapperBuilder(experiment.builder), max_num_actor_steps=5000)
    assert decay(recorded(dataclasses.replace(wrapped, seed=5), tmp_path / "wrapped")) == 2500
    assert recorded(wrapped, tmp_path / "wrapped").seed == 5


def test_a_schedule_that_was_given_stays_when_the_run_is_made_longer(tmp_path):
    recorded(cartpole(learning_rate_decay_updates=25_000), tmp_path)
    assert decay(recorded(cartpole(steps=500_000), tmp_path)) == 25_000


def test_a_sweep_that_is_made_longer_stretches_the_schedules_of_old_and_new_seeds(tmp_path, monkeypatch, capsys):
    def train_here(commands, at_once):
        for out, flags in commands.items():
            out.mkdir(parents=True, exist_ok=True)
            configs[out.name] = recorded(request(*flags).experiment, out)
            yield out, 0

    configs = {}
    monkeypatch.setattr("acmekit.cli.sweep_pool.train_all", train_here)
    sweep = ["sweep", "dqn", "CartPole-v1", "--out", str(tmp_path)]
    assert main([*sweep, "--n-step=2", "--steps=2000", "--seeds", "0"]) == 0
    assert main([*sweep, "--n-step=2", "--steps=6000", "--seeds", "0", "1"]) == 0
    assert [decay(configs[seed]) for seed in ("seed0", "seed1")] == [3000, 3000]
    assert configs["seed1"] == dataclasses.replace(configs["seed0"], seed=1)
    assert main([*sweep, "--steps=6000"]) == 2 and "n_step 2, not 3" in capsys.readouterr().err


def test_init_from_supplies_the_shapes_wherever_it_is_given(tmp_path):
    train(tiny(steps=100), tmp_path / "first")
    config = recorded(Experiment.from_preset("dqn", MATCH), tmp_path / "second", init_from=str(tmp_path / "first"))
    assert (config.builder.config["hidden_sizes"], config.builder.config["batch_size"]) == ([16], 64)
    assert Experiment.from_preset("munchausen", MATCH, init_from=str(tmp_path / "first")).builder.config.munchausen
    with pytest.raises(UsageError, match="work only with normalise_observations True"):
        Experiment.from_preset("dqn", MATCH, init_from=str(tmp_path / "first"), normalise_observations=False)


@pytest.mark.parametrize(
    ("agent", "keywords", "message"),
    [
        ("dqn", {"network": narrow, "hidden_sizes": (64, 64)}, "your own network would ignore it"),
        ("dqn", {"network": narrow, "dueling": False}, "your own network would ignore it"),
        ("dqn", {"epsilon_base": 0.1}, "no effect without epsilon_per_actor"),
        ("r2d2", {"epsilon_end": 0.1}, "no effect with epsilon_per_actor"),
        ("crossq", {"tau": 0.01}, "tau has no effect"),
        ("bc", {"steps": 100_000}, "takes no environment steps"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(agent, keywords, message):
    with pytest.raises(UsageError, match=message):
        Experiment.from_preset(agent, MATCH, **keywords)


@pytest.mark.parametrize(
    ("flags", "needed"),
    [("--num-envs 20", "2,560"), ("--num-unrolls 17", "3,072"), ("--launcher processes --num-actors 2", "2,048")],
)
def test_an_on_policy_run_that_is_shorter_than_a_rollout_is_refused(flags, needed, tmp_path, capsys):
    assert main(["train", "ppo", "CartPole-v1", "--steps=2000", *flags.split(), "--out", str(tmp_path / "run")]) == 2
    assert f"a rollout has {needed} steps" in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_a_config_field_with_the_name_of_a_flag_is_refused(monkeypatch):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config(DQNConfig):
        log_every: int = 1

    class Agent(DQNBuilder):
        config_class = Config

    monkeypatch.setattr("acmekit.builders.registry.find", lambda name: Agent)
    with pytest.raises(UsageError, match="log_every clashes"):
        request("own", MATCH)
    with pytest.raises(UsageError, match="log_every clashes"):
        Experiment.from_preset(Agent, MATCH, log_every=5)
