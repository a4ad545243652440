"""`--with`, and the wrappers that come with acmekit."""

import contextlib
import dataclasses

import gymnasium
import jax
import numpy as np
import pytest
from acme.types import Transition
from helpers import MATCH, TINY, TINY_FLAGS, Sampled, read, rows, spec_of, train
from jax_tasks import Cue

import acmekit
from acmekit import Experiment, UsageError
from acmekit.builders import (
    DQNBuilder,
    DQNConfig,
    GAILBuilder,
    GAILConfig,
    PPOBuilder,
    ResetsBuilder,
    ResetsConfig,
    RNDBuilder,
    RNDConfig,
    WrapperBuilder,
    registry,
)
from acmekit.cli import main
from acmekit.data import Episode, minari_files
from acmekit.envs import make_batch
from acmekit.learners import Batch, FlatSteps, Parameters
from acmekit.runs import RunDirectory
from acmekit.settings import Settings
from acmekit.testing import Match, Reach, check_builder
from acmekit.trees import named_leaves
from acmekit.types import OBSERVATION_STATISTICS

KEY = jax.random.PRNGKey(0)
OWN_WRAPPER = """
import dataclasses
from acmekit.builders import WrapperBuilder, setting
from acmekit.learners import Hooks
from acmekit.settings import Settings

@dataclasses.dataclass(frozen=True, kw_only=True)
class ScaleConfig(Settings):
    scale_by: float = setting(1.0, "Multiplies the rewards.")

class Scale(WrapperBuilder):
    wrapper_config_class = ScaleConfig

    def make_hooks(self, *arguments):
        scale = Hooks(rewards=lambda parameters, steps, key: self.wrapper_config.scale_by * steps.reward)
        return [*super().make_hooks(*arguments), scale]
"""


def write_expert(path, task, observations, actions, ends=(0.0,)):
    """A data set with one episode for each final discount in `ends`, which all have these steps."""
    with (
        contextlib.closing(make_batch(task, [0])) as batch,
        minari_files.episode_writer(path, batch.spaces, {}) as add,
    ):
        for end in ends:
            discount = np.append(np.ones(len(actions) - 1), end)
            add(Episode(observations, actions, np.zeros(len(actions)), discount))
    return str(path)


@pytest.fixture(scope="module")
def contrarian(tmp_path_factory):
    """An expert at Match who names the next symbol, and so is never paid. One episode in four is cut off."""
    symbols = np.int32([0, 1, 2, 3, 0, 1])
    path = tmp_path_factory.mktemp("data") / "contrarian"
    return write_expert(path, Match, symbols, (symbols[:-1] + 1) % 4, ends=(0.0, 0.0, 0.0, 1.0))


# The terms, against NumPy


def hooks_and_parameters(builder):
    """The outermost wrapper's hooks on Match, and its parts with weights that are far from their first."""
    spec, random = spec_of(Match()), np.random.default_rng(0)
    hooks = builder.make_hooks(KEY, builder.make_networks(spec), spec)[-1]
    weights = {name: part.params for name, part in hooks.parts.items()}
    weights = jax.tree.map(lambda leaf: np.float32(random.normal(size=leaf.shape)), weights)
    online = {name: weights.pop(name) for name, part in hooks.parts.items() if part.optimizer}
    return hooks, Parameters(online, {}, weights, np.uint32(0))


STEPS = FlatSteps(
    observation=np.int32([0, 1, 2]),
    action=np.int32([3, 3, 0]),
    reward=np.float32([0.5, 0, -1]),
    discount=np.ones(3, np.float32),
    next_observation=np.int32([1, 2, 3]),
    span=np.float32([1, 2, 3]),
    weight=np.float32([3, 1, 0]),
)


def linear(layer, inputs):
    return inputs @ layer["w"] + layer["b"]


def test_rnds_bonus_is_the_predictors_error_over_its_root_mean_square_so_far():
    hooks, parameters = hooks_and_parameters(RNDBuilder(DQNBuilder(), RNDConfig(rnd_weight=0.3, rnd_hidden_sizes=(5,))))
    parameters.statistics["rnd_scale"] = np.float32([3, 16])

    def features(weights):
        hidden = linear(weights["linear_1"], np.eye(4)[STEPS.next_observation])
        hidden = (hidden - hidden.mean(1, keepdims=True)) / np.sqrt(hidden.var(1, keepdims=True) + 1e-5)
        hidden = hidden * weights["layer_norm"]["scale"] + weights["layer_norm"]["offset"]
        return linear(weights["linear"], np.maximum(hidden, 0))

    errors = np.mean((features(parameters.online["rnd"]) - features(parameters.statistics["rnd_target"])) ** 2, 1)
    rewards, output = jax.jit(lambda *given: (hooks.rewards(*given), hooks.loss(*given)))(parameters, STEPS, KEY)
    assert rewards == pytest.approx(STEPS.reward + STEPS.span * 0.3 * errors / 4, rel=1e-4)
    assert output.loss == pytest.approx(np.average(errors, weights=STEPS.weight), rel=1e-4)
    mean_square = (3 * 16 + np.average(errors**2, weights=STEPS.weight)) / 4
    assert output.statistics["rnd_scale"] == pytest.approx([4, mean_square], rel=1e-4)


def test_rnd_normalises_its_observations_around_an_agent_that_does_not():
    spec = spec_of(Sampled(gymnasium.spaces.Box(0, 2_000, (2,)), gymnasium.spaces.Discrete(2)))
    networks = DQNBuilder(DQNConfig(**TINY)).make_networks(spec)  # They have statistics, which must stay unused.
    builder = RNDBuilder(DQNBuilder(DQNConfig(**TINY, normalise_observations=False)), RNDConfig(rnd_hidden_sizes=(5,)))
    core = builder.make_learner_core(KEY, networks, spec)
    seen, ones = np.float32([[999, 1_001], [1_001, 999]]), np.ones(2, np.float32)
    state, _ = core.step(core.init(), Batch(Transition(seen, np.int32([0, 1]), ones, ones, seen), ones))

    weights = named_leaves(state.parameters.online | state.parameters.statistics)
    centres = {name.split("/")[0]: leaf[2, 0] for name, leaf in weights.items() if OBSERVATION_STATISTICS in name}
    assert centres == pytest.approx({"q": 0, "rnd": 1_000, "rnd_target": 1_000}, abs=1)


def test_gails_loss_is_a_penalised_cross_entropy_and_its_reward_is_balanced_as_the_experts_episodes_end(contrarian):
    builder = GAILBuilder(DQNBuilder(), GAILConfig(dataset=contrarian, gail_hidden_sizes=(5,), gail_gradient_penalty=7))
    hooks, parameters = hooks_and_parameters(builder)
    expert = STEPS._replace(action=np.int32([1, 2, 3]))
    weights = parameters.online["gail"]

    def hidden(steps):
        inputs = np.concatenate([np.eye(4)[steps.observation], np.eye(4)[steps.action]], 1)
        return np.maximum(linear(weights["linear"], inputs), 0)

    def chance(steps):
        return 1 / (1 + np.exp(-linear(weights["logit"], hidden(steps))[:, 0]))

    def steepness(steps):
        slopes = ((hidden(steps) > 0) * weights["logit"]["w"].T) @ weights["linear"]["w"].T
        return np.sum(slopes**2, axis=1)

    both = jax.jit(lambda *given: (hooks.rewards(*given), hooks.loss(*given, expert)))
    rewards, output = both(parameters, STEPS, KEY)
    paid = -0.25 * np.log(1 - chance(STEPS)) + 0.75 * np.log(chance(STEPS))
    assert rewards == pytest.approx(STEPS.reward + STEPS.span * paid, rel=1e-4)
    cross_entropy = -np.average(np.log(1 - chance(STEPS)), weights=STEPS.weight) - np.log(chance(expert)).mean()
    penalty = np.average(steepness(STEPS), weights=STEPS.weight) + steepness(expert).mean()
    assert output.loss == pytest.approx(cross_entropy + 7 * penalty, rel=1e-4) and penalty > 0.01


def test_resets_come_at_each_period_up_to_the_last_and_keep_a_share_of_the_weights():
    config = ResetsConfig(reset_period=4, reset_until=8, reset_keep=0.25, reset_parts=("q",))
    builder, spec = ResetsBuilder(DQNBuilder(DQNConfig(**TINY)), config), spec_of(Match())
    networks = builder.make_networks(spec)
    hook = jax.jit(builder.make_hooks(KEY, networks, spec)[-1].weights)
    state = jax.tree.map(lambda leaf: np.asarray(leaf) + 1, builder.make_learner_core(KEY, networks, spec).init())
    fresh = jax.device_get(builder.make_parts(KEY, networks, spec)["q"].params)
    mixed = jax.tree.map(lambda old, new: 0.25 * old + 0.75 * new, state.parameters.online["q"], fresh)
    for updates, is_reset in {3: False, 4: True, 8: True, 12: False}.items():
        before = state._replace(parameters=state.parameters._replace(updates=np.uint32(updates)))
        after = jax.device_get(hook(before, KEY))
        expected = mixed if is_reset else state.parameters.online["q"]
        assert after.parameters.target["q"]["linear"]["w"] == pytest.approx(expected["linear"]["w"], abs=1e-6)
        assert after.parameters.online["q"]["linear"]["w"] == pytest.approx(expected["linear"]["w"], abs=1e-6)
    with pytest.raises(UsageError, match=r"no part 'critic'.\n.* some of q"):
        ResetsBuilder(builder.builder, ResetsConfig(reset_parts=("critic",))).make_hooks(KEY, networks, spec)


# Settings


def test_wrappers_come_from_flags_or_a_file_with_their_settings_and_the_agents_preset(tmp_path):
    (tmp_path / "run.yaml").write_text("with: [rnd, resets]\nrnd_weight: 3\n")
    experiment = Experiment.from_preset("dqn", "CartPole-v1", config=tmp_path / "run.yaml", batch_size=32)
    resets, rnd = experiment.builder, experiment.builder.builder
    assert (type(resets), rnd.wrapper_config.rnd_weight, registry.label(resets)) == (ResetsBuilder, 3, "DQN+RND+Resets")
    assert rnd.builder.config == Experiment.from_preset("dqn", "CartPole-v1", batch_size=32).builder.config
    assert (resets.wrapper_config.reset_period, resets.wrapper_config.reset_until) == (9_800, 24_500)

    replaced = Experiment.from_preset("dqn", "CartPole-v1", config=tmp_path / "run.yaml", with_=RNDBuilder)
    assert registry.label(replaced.builder) == "DQN+RND"
    assert type(Experiment.from_preset("dqn", "CartPole-v1", with_="none").builder) is DQNBuilder


@pytest.mark.parametrize("steps, warm_up", [(20_000, 10_000), (20_000, 15_000), (300_000, 295_000)])
def test_resets_follow_the_updates_that_come_after_replay_has_filled(steps, warm_up):
    experiment = Experiment.from_preset("sac", "Pendulum-v1", with_="resets", steps=steps, min_replay_size=warm_up)
    updates = (steps - warm_up) * experiment.builder.config.updates_per_step(1)
    config = experiment.builder.wrapper_config
    assert (config.reset_period, config.reset_until) == (updates / 5, updates / 2)


def test_resumed_resets_end_at_half_of_the_updates_whatever_the_earlier_ratios_were(tmp_path):
    flags = [*TINY_FLAGS, "--with=resets", "--min-replay-size=20", "--eval-episodes=0", "--out", str(tmp_path)]
    assert main(["train", "dqn", MATCH, *flags, "--steps=400", "--samples-per-insert=2"]) == 0
    assert main(["resume", str(tmp_path), "--steps=440", "--samples-per-insert=16"]) == 0
    assert main(["resume", str(tmp_path), "--steps=540"]) == 0
    last_reset = read(tmp_path, "config")["builder"]["config"]["reset_until"]
    assert 0.4 < last_reset / read(tmp_path, "summary")["learner_steps"] < 0.52


def test_help_and_tables_show_what_wrappers_add_and_gail_takes_the_data_set(contrarian, capsys):
    with contextlib.suppress(SystemExit):
        main(["train", "dqn", "--with", "gail", "--with=rnd", "--help"])
    text = capsys.readouterr().out
    assert text.index("GAILBuilder:") < text.index("  --dataset TEXT") < text.index("RNDBuilder:")
    assert main(["tables", "dqn", MATCH, "--with", "gail", "--dataset", contrarian]) == 0
    assert [line for line in capsys.readouterr().out.splitlines() if line.isidentifier()] == [
        "priority_table",
        "expert",
    ]


class Clashing(WrapperBuilder):
    @dataclasses.dataclass(frozen=True)
    class Config(Settings):
        learning_rate: float = 1.0

    wrapper_config_class = Config


@pytest.mark.parametrize(
    ("agent", "wrappers", "message"),
    [
        ("dqn", ["rdn"], "unknown wrapper 'rdn'.*\nThe wrappers are .*gail"),
        ("rnd", [], "rnd wraps an agent"),
        ("dqn", ["rnd", "rnd"], "twice"),
        ("dqn", [PPOBuilder], "not a wrapper of agents"),
        ("dqn", [Clashing], "learning_rate of Clashing is also"),
        ("dqn", ["gail"], "no expert to imitate"),
        ("bc", ["gail"], "an agent that acts"),
        ("sac", ["rnd"], "SACBuilder needs Box actions"),
    ],
)
def test_a_wrapper_that_cannot_work_is_refused_before_anything_is_written(agent, wrappers, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        train(Experiment.from_preset(agent, MATCH, with_=wrappers), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--rnd-weight", "2"], "It comes with --with rnd."),
        (["--with", "resets", "--steps", "2000", "--reset-period", "50000"], "nothing would be reset"),
    ],
)
def test_a_wrappers_setting_that_would_do_nothing_is_refused(flags, message, tmp_path, capsys):
    assert main(["train", "dqn", MATCH, *flags, "--out", str(tmp_path / "run")]) == 2
    assert message in capsys.readouterr().err


def test_a_plugins_wrapper_is_listed_and_found(tmp_path, monkeypatch, capsys):
    (tmp_path / "scale_plugin.py").write_text(OWN_WRAPPER)
    (info := tmp_path / "scale-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: scale\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[acmekit.wrappers]\nscale = scale_plugin:Scale\nbad = nowhere:B\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["list"]) == 0
    listed = capsys.readouterr().out.partition("for --with:")[2]
    assert "\nscale" in listed and "bad        BROKEN" in listed
    assert Experiment.from_preset("dqn", MATCH, with_="scale", scale_by=2).builder.wrapper_config.scale_by == 2


# Runs


def test_a_run_keeps_a_users_wrapper_and_its_settings_for_every_command(tmp_path, capsys):
    (tmp_path / "scale.py").write_text(OWN_WRAPPER)
    out = str(tmp_path / "run")
    command = ["train", "dqn", MATCH, *TINY_FLAGS, "--learning-rate", "0.02", "--discount", "0", "--out", out]
    assert main([*command, "--steps", "300", "--with", f"{tmp_path}/scale.py:Scale", "--scale-by", "-1"]) == 0
    assert main([*command, "--steps", "400", "--resume"]) == 2
    assert "holds a run of DQNBuilder with Scale, not of DQNBuilder" in capsys.readouterr().err

    (tmp_path / "scale.py").unlink()  # The run has a copy.
    assert main(["resume", out, "--steps", "600", "--scale-by", "-2"]) == 0
    assert [(change["name"], change["new"]) for change in read(out, "config")["changes"]] == [("scale_by", -2)]
    assert acmekit.evaluate(out, episodes=4)["return_mean"] == 0  # It has learned to avoid every reward.
    assert main(["report", out, "--out", str(tmp_path / "report.html")]) == 0
    assert "DQN+Scale" in (tmp_path / "report.html").read_text()


class Gallery(Match):
    """Action 3 shows a picture that is always new, and costs 0.01. The others show a blank one for nothing."""

    observation_space = gymnasium.spaces.Box(-1.0, 1.0, (16,))
    _is_looking = False

    def _observe(self):
        return np.float32(self._is_looking * self.np_random.uniform(-1, 1, 16))

    def _act(self, action):
        self._is_looking = action == 3
        return -0.01 * self._is_looking


def test_rnd_pays_a_cost_to_see_what_is_new(tmp_path):
    settings = {"learning_rate": 0.02, "discount": 0.0, "n_step": 1, "rnd_learning_rate": 0.01, "steps": 400}
    result = train(Experiment.from_preset("dqn", Gallery, with_="rnd", **TINY | settings), tmp_path)
    assert result.eval_return == pytest.approx(-0.05)


class Unpaid(Match):
    def _act(self, action):
        return 0.0


@pytest.mark.long
def test_gail_imitates_and_not_even_a_recurrent_agent_sees_the_environments_rewards(contrarian, tmp_path):
    small = {"hidden_sizes": [16], "lstm_size": 8, "burn_in_length": 1, "trace_length": 5, "batch_size": 16}
    fast = {"min_replay_size": 16, "learning_rate": 0.01, "gail_learning_rate": 0.01, "discount": 0.0}
    for task in (Match, Unpaid):
        experiment = Experiment.from_preset("r2d2", task, with_="gail", dataset=contrarian, steps=1200, **small | fast)
        train(experiment, tmp_path / task.__name__, eval_episodes=0)
    paid, unpaid = (RunDirectory(tmp_path / name).checkpoints.latest() for name in ("Match", "Unpaid"))
    assert paid.contents["learner.safetensors"] == unpaid.contents["learner.safetensors"]
    policy = acmekit.load_policy(tmp_path / "Match")
    assert [policy(symbol) for symbol in (0, 1, 2, 3, 0)] == [1, 2, 3, 0, 1]


@pytest.mark.long
def test_all_three_stack_in_a_compiled_ppo_run_that_goes_on_on_the_host(tmp_path):
    cues = np.int32([0, 1, 1, 0, 1, 0])
    data = write_expert(tmp_path / "data", Cue, np.eye(2, dtype=np.float32)[cues], 1 - cues[:-1], ends=(1.0,))
    settings = {"hidden_sizes": [16], "unroll_length": 16, "batch_size": 64, "num_epochs": 4, "learning_rate": 0.01}
    settings |= {"with_": ["rnd", "gail", "resets"], "dataset": data, "gail_learning_rate": 0.01, "rnd_weight": 0.1}
    out = tmp_path / "run"
    result = train(Experiment.from_preset("ppo", Cue, steps=4096, **settings), out, launcher="compiled")
    assert result.eval_return == 0 and {"loss", "rnd_bonus", "gail_accuracy"} <= rows(out, "learner")[-1].keys()
    result = train(Experiment.from_preset("ppo", Cue, steps=4608, **settings), out, resume=True, launcher="single")
    assert result.eval_return == 0 and result.tables["expert"]["samples"]


@pytest.mark.long
def test_all_three_stack_around_sac_and_pass_the_check(tmp_path):
    goals = np.linspace(-1, 1, 6, dtype=np.float32)[:, None]
    data = write_expert(tmp_path / "data", Reach, goals, 3 + 2 * goals[:-1])
    wrappers = {"with_": ["resets", "gail", "rnd"], "dataset": data, "reset_period": 3}
    lines = []
    check_builder(Experiment.from_preset("sac", Reach, **TINY | wrappers).builder, Reach, report=lines.append)
    assert lines[-1] == "save and restore round-trip"
