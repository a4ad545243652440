"""What a run's settings come to, from the command line and from Python."""

import dataclasses

import pytest
from helpers import MATCH, TINY, TINY_FLAGS, read, tiny, train

import acmekit
from acmekit import Experiment, UsageError
from acmekit.builders import BCBuilder, DQNBuilder, DQNConfig, WrapperBuilder
from acmekit.cli import main
from acmekit.cli.layering import make_parser, read_request
from acmekit.envs import NamedEnvironment
from acmekit.launch.runner import prepare
from acmekit.networks import make_dqn_networks
from acmekit.testing import Corridor
from acmekit.training import recording

LIMIT = "gymnasium.wrappers:TimeLimit(max_episode_steps=9)"


def recorded(experiment, out, **options):
    """The config that a launch in `out` would have. It leaves a new run's there, and trains nothing."""
    context = prepare(experiment, out, True, options)
    context.prebuilt.close()
    config = recording.describe(context)
    if not context.directory.holds_run():
        context.directory.write("config", config.to_json())
    return config


def cartpole(**keywords):
    return Experiment.from_preset("dqn", "CartPole-v1", **keywords)


def decay(config):
    return config.builder.config["learning_rate_decay_updates"]


def narrow(spec):
    return make_dqn_networks(spec, (4,))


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


def test_resuming_on_the_command_line_stretches_a_presets_schedule(tmp_path):
    flags = [*TINY_FLAGS, "--steps=200", "--eval-episodes=0", "--seed=2", "--out", str(tmp_path)]
    assert main(["train", "dqn", "CartPole-v1", *flags]) == 0
    assert read(tmp_path, "config")["builder"]["config"]["learning_rate_decay_updates"] == 200 * 4 / 16
    assert main(["resume", str(tmp_path), "--steps=100"]) == 0
    # The first 200 steps made a quarter of an update each, and the next 200 make a half.
    assert main(["resume", str(tmp_path), "--steps=400", "--samples-per-insert=8"]) == 0
    config = read(tmp_path, "config")
    assert config["builder"]["config"]["learning_rate_decay_updates"] == 150
    assert (config["preset"], config["seed"]) == ("dqn CartPole-v1", 2)


def test_a_sweep_that_is_made_longer_stretches_the_schedules_of_old_and_new_seeds(tmp_path, monkeypatch, capsys):
    def train_here(commands, at_once):
        for out, flags in commands.items():
            out.mkdir(parents=True, exist_ok=True)
            configs[out.name] = recorded(read_request(make_parser("train"), flags).experiment, out)
            yield out, 0

    configs = {}
    monkeypatch.setattr("acmekit.cli.sweep_pool.train_all", train_here)
    sweep = ["sweep", "dqn", "CartPole-v1", "--out", str(tmp_path)]
    assert main([*sweep, "--n-step=2", "--steps=2000", "--seeds", "0"]) == 0
    assert main([*sweep, "--n-step=2", "--steps=6000", "--seeds", "0", "1"]) == 0
    assert [decay(configs[seed]) for seed in ("seed0", "seed1")] == [3000, 3000]
    assert configs["seed1"] == dataclasses.replace(configs["seed0"], seed=1)
    assert main([*sweep, "--steps=6000"]) == 2 and "n_step 2, not 3" in capsys.readouterr().err


def test_a_finished_run_does_not_stand_in_for_another(tmp_path):
    def finish(**keywords):
        return train(Experiment.from_preset("dqn", MATCH, steps=100, **keywords), tmp_path, resume=True)

    result, config = finish(**TINY), read(tmp_path, "config")
    assert finish() == result == finish(**TINY)
    for change in ({"learning_rate": 0.1}, {"seed": 1}, {"wrapper": LIMIT}, {"num_envs": 2}, {"network": narrow}):
        with pytest.raises(UsageError, match="has already finished with"):
            finish(**change, name="other")
    with pytest.raises(UsageError, match=r"finished with learning_rate 0\.001, not 0\.1"):
        train(tiny(steps=100, learning_rate=0.1), tmp_path, resume=True)
    assert read(tmp_path, "config") == config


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
        read_request(make_parser("train"), ["own", MATCH])
    with pytest.raises(UsageError, match="log_every clashes"):
        Experiment.from_preset(Agent, MATCH, log_every=5)


def test_a_data_set_that_was_replaced_is_a_change(tmp_path, caplog):
    def record(seed):
        acmekit.record(tmp_path / "expert", tmp_path / f"set{seed}", episodes=4, seed=seed)
        return tmp_path / f"set{seed}"

    def clone(updates):
        experiment = Experiment.from_preset(BCBuilder, MATCH, dataset=str(first), hidden_sizes=(4,), updates=updates)
        return train(experiment, tmp_path / "clone", resume=True)

    train(tiny(steps=100), tmp_path / "expert")
    first, second = record(0), record(1)
    clone(10)
    first.rename(tmp_path / "aside")
    second.rename(first)
    with pytest.raises(UsageError, match="already finished with dataset_sha256"):
        clone(10)
    clone(20)
    (change,) = read(tmp_path / "clone", "config")["changes"]
    assert (change["name"], change["actor_steps"]) == ("dataset_sha256", 10) and "dataset_sha256 changes" in caplog.text
